import contextlib
import itertools
import json
import os
import queue
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
import tritonclient.utils.shared_memory as shm
from gates import Gate
from harness import X_TO_Y, serve, wait_until, write_chain, write_expression, write_model
from python_scripts import EACH_NUMBER
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

from pyruntime.options.resolve import parse_options
from pyruntime.service import Service

TEXTS = """
input { name: "X" data_type: TYPE_STRING dims: [-1] }
output { name: "Y" data_type: TYPE_STRING dims: [-1] }
"""

THREE = "".join(
    f'{role} {{ name: "{prefix}{i}" data_type: TYPE_FP32 dims: [-1] }}\n'
    for role, prefix in (("input", "X"), ("output", "Y"))
    for i in range(3)
)
THREE_MODEL = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        inputs = [pb_utils.get_input_tensor_by_name(requests[0], f"X{i}") for i in range(3)]
        outputs = [pb_utils.Tensor(f"Y{i}", -x.as_numpy()) for i, x in enumerate(inputs)]
        return [pb_utils.InferenceResponse(outputs)]
"""

_serials = itertools.count()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("shared")
    write_expression(root, "add_one", "np.add(x, 1, out=x)")
    write_expression(root, "shout", "x + b'!'", TEXTS)
    write_model(root, "three", THREE, THREE_MODEL)
    write_chain(root, "chain", ["add_one", "add_one"])
    write_model(root, "each", X_TO_Y + "model_transaction_policy { decoupled: true }", EACH_NUMBER)
    Gate(root, "gated").write()
    return root


@pytest.fixture(scope="module")
def servers(repository):
    flags = ["--pool-byte-size=16777216"]
    with (
        serve(repository, *flags) as native,
        serve(repository, *flags, "--grpc-transport=grpcio") as grpcio,
    ):
        yield {"http": native, "grpc": native, "grpcio": grpcio}


class Region:
    def __init__(self, size):
        self.name = f"region {next(_serials)}"
        self.key = f"/pyruntime-test-{os.getpid()}-{next(_serials)}"
        self.path = Path("/dev/shm" + self.key)
        self.handle = shm.create_shared_memory_region(self.name, self.key, size)

    def put(self, array, offset=0):
        shm.set_shared_memory_region(self.handle, [array], offset)

    def get(self, count, offset=0, dtype=np.float32):
        return shm.get_contents_as_numpy(self.handle, dtype, [count], offset).copy()


class Client:
    def __init__(self, server, protocol, stack):
        self.server = server
        self.module = tritonclient.http if protocol == "http" else tritonclient.grpc
        self.connect = server.http_client if protocol == "http" else server.grpc_client
        self.api = stack.enter_context(self.connect())
        self._stack = stack

    def create(self, size):
        region = Region(size)
        self._stack.callback(shm.destroy_shared_memory_region, region.handle)
        return region

    def region(self, size):
        region = self.create(size)
        self.api.register_system_shared_memory(region.name, region.key, size)
        return region

    def input(self, region, count, offset=0, size=None, name="X", datatype="FP32"):
        tensor = self.module.InferInput(name, [count], datatype)
        tensor.set_shared_memory(region.name, count * 4 if size is None else size, offset)
        return tensor

    def output(self, region, size, offset=0, name="Y"):
        tensor = self.module.InferRequestedOutput(name)
        tensor.set_shared_memory(region.name, size, offset)
        return tensor

    def status(self, *name):
        found = self.api.get_system_shared_memory_status(*name)
        if self.module is tritonclient.http:
            return [(r["name"], r["key"], r["offset"], r["byte_size"]) for r in found]
        return sorted((r.name, r.key, r.offset, r.byte_size) for r in found.regions.values())

    def infer_aside(self, *arguments, **options):
        """On a connection of its own, for another thread."""
        with self.connect() as api:
            return api.infer(*arguments, **options)


@pytest.fixture(params=["http", "grpc", "grpcio"])
def client(request, servers):
    with contextlib.ExitStack() as stack:
        client = Client(servers[request.param], request.param, stack)
        yield client
        client.api.unregister_system_shared_memory()


@contextlib.contextmanager
def refused(words, statuses=("400", "StatusCode.INVALID_ARGUMENT")):
    with pytest.raises(InferenceServerException, match=words) as caught:
        yield
    assert caught.value.status() in statuses


def test_regions_are_listed_until_they_are_unregistered(client):
    one, other = client.region(64), client.create(8192)
    client.api.register_system_shared_memory(other.name, other.key, 100, offset=4097)
    rows = [(one.name, one.key, 0, 64), (other.name, other.key, 4097, 100)]
    assert client.status() == sorted(rows)
    assert client.status(other.name) == rows[1:]
    with refused("already in manager", ("400", "StatusCode.ALREADY_EXISTS")):
        client.api.register_system_shared_memory(one.name, other.key, 8)

    client.api.unregister_system_shared_memory(one.name)
    client.api.unregister_system_shared_memory(one.name)
    assert client.status() == rows[1:]
    with refused("Unable to find system shared memory", ("404", "StatusCode.NOT_FOUND")):
        client.status(one.name)
    client.api.unregister_system_shared_memory()
    assert client.status() == []


@pytest.mark.parametrize("count", [4, 300_000])
def test_tensors_pass_through_regions_and_the_input_is_left_alone(client, count):
    x = np.arange(count, dtype=np.float32)
    source, target = client.region(x.nbytes), client.region(x.nbytes)
    source.put(x)
    outputs = [client.output(target, x.nbytes)]
    result = client.api.infer("chain", [client.input(source, count)], outputs=outputs)
    np.testing.assert_array_equal(target.get(count), x + 2)
    np.testing.assert_array_equal(source.get(count), x)
    if client.module is tritonclient.http:
        assert result.get_output("Y") == {"name": "Y", "datatype": "FP32", "shape": [count]}
    else:
        assert list(result.get_output("Y").shape) == [count]
        assert list(result.get_response().raw_output_contents) == [b""]


def test_offsets_add_up_and_nothing_else_is_written(client):
    region = client.create(8192)
    client.api.register_system_shared_memory(region.name, region.key, 100, offset=4097)
    region.put(np.float32([1, 2]), 4097 + 2)
    expected = bytearray(region.path.read_bytes())
    expected[4097 + 50 : 4097 + 58] = np.float32([2, 3]).tobytes()
    outputs = [client.output(region, 50, offset=50)]
    client.api.infer("add_one", [client.input(region, 2, offset=2)], outputs=outputs)
    assert region.path.read_bytes() == expected


def test_bytes_tensors_pass_through_regions(client):
    serialized = serialize_byte_tensor(np.array([b"a", b"", b"\xff\0"], object))
    region = client.region(128)
    region.put(serialized)
    x = client.input(region, 3, size=len(serialized.item()), datatype="BYTES")
    client.api.infer("shout", [x], outputs=[client.output(region, 64, offset=64)])
    assert region.get(3, 64, np.object_).tolist() == [b"a!", b"!", b"\xff\0!"]


def test_any_mix_of_tensors_may_be_in_regions(client):
    region = client.region(64)
    for shared in itertools.product([False, True], repeat=3):
        region.put(np.float32([1, 2, 3, 0, 0, 0]))
        inputs, outputs = [], []
        for i, is_shared in enumerate(shared):
            if is_shared:
                inputs.append(client.input(region, 1, 4 * i, name=f"X{i}"))
                outputs.append(client.module.InferRequestedOutput(f"Y{i}"))
            else:
                tensor = client.module.InferInput(f"X{i}", [1], "FP32")
                inputs.append(tensor.set_data_from_numpy(np.float32([i + 1])))
                outputs.append(client.output(region, 4, 12 + 4 * i, f"Y{i}"))
        result = client.api.infer("three", inputs, outputs=outputs)
        found = [
            result.as_numpy(f"Y{i}")[0] if shared[i] else region.get(1, 12 + 4 * i)[0]
            for i in range(3)
        ]
        assert found == [-1, -2, -3]


def test_a_bad_key_or_range_is_not_registered(client):
    region = client.create(64)
    for key in ("", "/", "../etc/passwd", "/a/b", region.key + "\0x", "k" * 2000):
        with refused("invalid shm key"):
            client.api.register_system_shared_memory("r", key, 8)
    for key in (region.key + "-gone", "/..", "k" * 300):
        with refused("Unable to open shared memory region"):
            client.api.register_system_shared_memory("r", key, 8)
    for size, offset in ((65, 0), (0, 0), (1, 64), (33, 32), (2**63 - 1, 2**63 - 1)):
        with refused("within the 64 bytes"):
            client.api.register_system_shared_memory("r", region.key, size, offset)
    with refused("offset"):
        client.api.register_system_shared_memory("r", region.key, 2, 2**64 - 1)
    assert client.status() == []


def test_a_tensor_that_does_not_fit_its_region_is_refused(client):
    region, unknown = client.region(64), client.create(64)
    fine = client.input(region, 4)
    for x, y, words in (
        (client.input(unknown, 4), None, "input 'X': Unable to find shared memory region"),
        (client.input(region, 4, offset=65), None, "input 'X': Invalid offset for"),
        (client.input(region, 4, offset=52), None, r"input 'X': Invalid offset \+ byte size"),
        (client.input(region, 4, offset=-4), None, "shared_memory_offset"),
        (client.input(region, 4, size=2**63 - 1), None, "Invalid offset"),
        (client.input(region, 4, size=12), None, "expected 16 bytes"),
        (fine, client.output(unknown, 16), "output 'Y': Unable to find"),
        (fine, client.output(region, 16, offset=52), "output 'Y': Invalid offset"),
        (fine, client.output(region, 15), "should be at least 16 bytes"),
    ):
        with refused(words):
            client.api.infer("add_one", [x], outputs=[y] if y else None)
    assert region.path.read_bytes() == bytes(64)


def test_a_huge_sparse_input_is_refused_unread(client):
    region = client.region(2**30)
    with refused("--pool-byte-size"):
        client.api.infer("add_one", [client.input(region, 2**28)])


def test_an_output_cannot_go_to_two_ranges(client):
    region = client.region(48)
    outputs = [client.output(region, 16, offset) for offset in (16, 32)]
    with refused("'Y'"):
        client.api.infer("add_one", [client.input(region, 4)], outputs=outputs)


@pytest.mark.parametrize("size", [16, 1 << 20])
def test_a_truncated_region_fails_only_its_own_requests(client, repository, size):
    source, target = client.region(size), client.region(size)
    call = {"inputs": [client.input(source, size // 4)], "outputs": [client.output(target, size)]}
    with ThreadPoolExecutor() as threads, Gate(repository, "gated") as gate:
        answer = threads.submit(client.infer_aside, "gated", **call)
        wait_until(gate.executions)
        os.truncate(source.path, 8)
        os.truncate(target.path, 0)
    with refused("output 'Y': .* was truncated"):
        answer.result()
    assert target.path.stat().st_size == 0
    with refused("input 'X': .* was truncated"):
        client.api.infer("add_one", **call)
    assert client.server.infer("add_one", [1])["Y"] == [2]


def test_a_call_keeps_a_region_that_is_unregistered_and_unlinked(client, repository):
    region = client.region(16)
    region.put(np.float32([5, 6]))
    call = {"inputs": [client.input(region, 2)], "outputs": [client.output(region, 8, offset=8)]}
    with ThreadPoolExecutor() as threads, Gate(repository, "gated") as gate:
        answer = threads.submit(client.infer_aside, "gated", **call)
        wait_until(gate.executions)
        client.api.unregister_system_shared_memory(region.name)
        region.path.unlink()
        region.path.write_bytes(bytes(16))
    answer.result()
    assert region.get(4).tolist() == [5, 6, 5, 6]
    assert region.path.read_bytes() == bytes(16)


@pytest.mark.parametrize("client", ["grpc", "grpcio"], indirect=True)
def test_a_stream_uses_regions_and_outlives_a_bad_one(client):
    region = client.region(8)
    region.put(np.float32([1]))
    errors = queue.Queue()
    client.api.start_stream(lambda result, error: errors.put(error))
    for room in (3, 4):
        outputs = [client.output(region, room, offset=4)]
        client.api.async_stream_infer("add_one", [client.input(region, 1)], outputs=outputs)
    assert "should be at least 4 bytes" in errors.get(timeout=30).message()
    assert errors.get(timeout=30) is None
    client.api.stop_stream()
    assert region.get(2).tolist() == [1, 2]


@pytest.mark.parametrize("client", ["grpc", "grpcio"], indirect=True)
def test_a_later_response_is_refused_rather_than_overwrite_the_first(client):
    region = client.region(12)
    region.put(np.float32([5, 6]))
    errors = queue.Queue()
    client.api.start_stream(lambda result, error: errors.put(error))
    outputs = [client.output(region, 4, offset=8)]
    client.api.async_stream_infer("each", [client.input(region, 2)], outputs=outputs)
    assert errors.get(timeout=30) is None
    assert "holds an earlier response" in str(errors.get(timeout=30))
    client.api.stop_stream()
    assert region.get(1, offset=8) == [5]


@pytest.mark.parametrize("client", ["grpc"], indirect=True)
def test_a_streams_requests_run_in_order_whatever_their_sizes(client, repository):
    region = client.region(4 << 20)
    region.put(np.float32([0, 1, 2, 3]))
    errors = queue.Queue()
    client.api.start_stream(lambda result, error: errors.put(error))
    with Gate(repository, "gated") as gate:
        for index, count in enumerate([1_000_000, 1, 500_000, 1]):
            client.api.async_stream_infer("gated", [client.input(region, count, 4 * index)])
    assert [errors.get(timeout=30) for _ in range(4)] == [None] * 4
    client.api.stop_stream()
    assert gate.executions() == [[0], [1], [2], [3]]


@pytest.mark.parametrize("client", ["grpc"], indirect=True)
def test_clients_may_leave_and_unregister_while_their_tensors_are_copied(client):
    count = 1 << 20
    for delay_s in np.linspace(0, 0.01, 12):
        region = client.region(4 * count)
        outputs = [client.output(region, 4 * count)]
        call = client.api.async_infer(
            "add_one", [client.input(region, count)], lambda result, error: None, outputs=outputs
        )
        time.sleep(delay_s)
        call.cancel()
        client.api.unregister_system_shared_memory(region.name)
    wait_until(lambda: client.server.metric("pyruntime_waiting_bytes") == 0)
    assert client.server.infer("add_one", [1])["Y"] == [2]


def test_there_are_no_cuda_regions(client):
    found = client.api.get_cuda_shared_memory_status()
    assert not (found if client.module is tritonclient.http else found.regions)
    region = client.region(8)
    client.api.unregister_cuda_shared_memory()
    assert client.status() == [(region.name, region.key, 0, 8)]
    with refused("use system shared memory"):
        client.api.register_cuda_shared_memory("r", b"AAAA", 0, 64)


def test_both_protocols_see_the_same_regions(servers):
    with contextlib.ExitStack() as stack:
        http, grpc = (Client(servers[name], name, stack) for name in ("http", "grpc"))
        region = http.region(4)
        assert grpc.api.infer("add_one", [grpc.input(region, 1)]).as_numpy("Y") == [1]
        grpc.api.unregister_system_shared_memory()
        assert http.status() == []
        assert "system_shared_memory" in http.api.get_server_metadata()["extensions"]


SHARED = {"shared_memory_region": "r", "shared_memory_byte_size": 4}
X = {"name": "X", "datatype": "FP32", "shape": [1]}


@pytest.mark.parametrize(
    ("x", "y", "words"),
    [
        ({"parameters": SHARED, "data": [1]}, {}, "neither 'data'"),
        ({"parameters": {"shared_memory_region": "r"}}, {}, "'shared_memory_byte_size'"),
        ({"parameters": {"shared_memory_offset": 0}}, {}, "'shared_memory_region'"),
        ({"parameters": SHARED | {"shared_memory_region": 1}}, {}, "expected a string"),
        ({"data": [1]}, SHARED | {"classification": 1}, "both"),
        ({"data": [1]}, SHARED | {"binary_data": True}, "both"),
    ],
)
def test_parameters_that_contradict_each_other_are_refused(servers, x, y, words):
    body = json.dumps({"inputs": [X | x], "outputs": [{"name": "Y", "parameters": y}]}).encode()
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"http://{servers['http'].http}/v2/models/add_one/infer", body)
    with caught.value as reply:
        assert reply.status == 400
        assert words in json.load(reply)["error"]


@pytest.mark.parametrize("transport", ["native", "grpcio"])
def test_the_flag_turns_shared_memory_off(tmp_path, transport):
    write_expression(tmp_path, "add_one", "x + 1")
    flags = ["--allow-client-shm=false", f"--grpc-transport={transport}"]
    with serve(tmp_path, *flags) as server, contextlib.ExitStack() as stack:
        for protocol in ("http", "grpc"):
            client = Client(server, protocol, stack)
            with refused("--allow-client-shm=true"):
                client.region(8)
            with refused("--allow-client-shm=true"):
                client.api.infer("add_one", [client.input(client.create(8), 2)])
            client.api.unregister_system_shared_memory()
            assert client.status() == []
        assert "system_shared_memory" not in client.api.get_server_metadata().extensions


@pytest.mark.parametrize(("flags", "elsewhere"), [([], False), (["--allow-client-shm=true"], True)])
def test_only_the_flag_turns_it_on_away_from_loopback(tmp_path, flags, elsewhere):
    """With no server, so that the test opens no port to the network."""
    options = parse_options([f"--model-repository={tmp_path}", *flags])
    service = Service(options, mock.Mock(), mock.Mock())
    assert (service.for_endpoint(is_loopback=False).regions is not None) == elsewhere
    assert service.for_endpoint(is_loopback=True).regions is not None
