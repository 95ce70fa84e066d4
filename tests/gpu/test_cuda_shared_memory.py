"""The CUDA shared-memory extension. Clients' memory belongs to a process of the test's own."""

import base64
import contextlib
import json
import os
import queue
import subprocess
import sys

import numpy as np
import psutil
import pytest
import tritonclient.grpc
import tritonclient.http
from gpu_libraries import is_fake
from gpu_models import (
    ADD_ONE,
    ADD_TEN_IN_PLACE,
    WHERE,
    DriverLog,
    fake_memory_in,
    kill,
    numbers,
    serve_on_gpus,
    worker_named,
    write_step,
)
from harness import X_TO_Y, serve, write_chain, write_expression, write_model
from pipelines import fetch
from python_scripts import EACH_NUMBER
from tritonclient.utils import InferenceServerException, serialize_byte_tensor

# Answers each line, an expression, with a line of JSON.
OWNER = """
import json, sys
import numpy as np, toy_cuda as toy
arrays = {}
def new(name, size):
    arrays[name] = toy.Array([size], np.uint8)
    return arrays[name].ipc_handle().hex()
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""


class Owner:
    def __init__(self, process):
        self._process = process

    def ask(self, expression):
        print(expression, file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def allocate(self, name, size):
        return base64.b64encode(bytes.fromhex(self.ask(f"new({name!r}, {size})")))

    def write(self, name, data):
        self.ask(f"arrays[{name!r}].set(np.frombuffer(bytes.fromhex({data.hex()!r}), 'u1')).size")

    def read(self, name):
        return bytes.fromhex(self.ask(f"arrays[{name!r}].get().tobytes().hex()"))


@pytest.fixture(scope="module")
def owner(gpu_env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", OWNER], env=os.environ | gpu_env, **pipes) as one:
        yield Owner(one)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    return DriverLog(tmp_path_factory.mktemp("driver") / "log")


@pytest.fixture(scope="module")
def server(tmp_path_factory, gpu_env, driver):
    root = tmp_path_factory.mktemp("models")
    write_step(root, "add_one", ADD_ONE)
    write_step(root, "in_place", ADD_TEN_IN_PLACE)
    write_step(root, "where", WHERE)
    write_step(root, "cached", ADD_ONE, X_TO_Y + "response_cache { enable: true }")
    write_chain(root, "chain", ["add_one", "in_place"])
    write_model(root, "each", X_TO_Y + "model_transaction_policy { decoupled: true }", EACH_NUMBER)
    write_expression(root, "numpy", "x * 2")
    write_expression(root, "strings", "x + b'!'", X_TO_Y.replace("FP32", "STRING"))
    with serve_on_gpus(root, "--cache-config=local,size=100000", env=gpu_env | driver.env) as one:
        yield one


class Client:
    def __init__(self, module, api, owner):
        self.module, self.api, self.owner = module, api, owner

    def region(self, name, size, data=b""):
        self.api.register_cuda_shared_memory(name, self.owner.allocate(name, size), 0, size)
        self.owner.write(name, data.ljust(size, b"\0"))

    def status(self, name=""):
        found = self.api.get_cuda_shared_memory_status(name)
        if self.module is tritonclient.http:
            return [(one["name"], one["device_id"], one["byte_size"]) for one in found]
        return sorted((one.name, one.device_id, one.byte_size) for one in found.regions.values())

    def infer(self, model, count, source, target=None, datatype="FP32"):
        """`source` and `target` are (region, byte_size, offset)."""
        x = self.module.InferInput("X", [count], datatype)
        if isinstance(source, tuple):
            x.set_shared_memory(*source)
        else:
            x.set_data_from_numpy(source)
        y = self.module.InferRequestedOutput("Y")
        if target:
            y.set_shared_memory(*target)
        return self.api.infer(model, [x], outputs=[y])

    def floats(self, name):
        return np.frombuffer(self.owner.read(name), np.float32)


@pytest.fixture(params=["http", "grpc"])
def client(request, server, owner):
    module = getattr(tritonclient, request.param)
    with module.InferenceServerClient(getattr(server, request.param)) as api:
        yield Client(module, api, owner)
        api.unregister_cuda_shared_memory()


@contextlib.contextmanager
def refused(words):
    with pytest.raises(InferenceServerException, match=words) as caught:
        yield
    assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT")


@pytest.mark.parametrize("client", ["grpc"], indirect=True)
def test_a_later_response_is_refused_rather_than_overwrite_the_first(client):
    client.region("out", 4)
    x, y = client.module.InferInput("X", [2], "FP32"), client.module.InferRequestedOutput("Y")
    x.set_data_from_numpy(np.float32([5, 6]))
    y.set_shared_memory("out", 4)
    errors = queue.Queue()
    client.api.start_stream(lambda result, error: errors.put(error))
    client.api.async_stream_infer("each", [x], outputs=[y])
    assert errors.get(timeout=30) is None
    assert "holds an earlier response" in str(errors.get(timeout=30))
    client.api.stop_stream()
    assert client.floats("out") == [5]


def test_regions_are_listed_until_they_are_unregistered(client):
    client.region("a", 16)
    client.region("b", 32)
    assert client.status() == [("a", 0, 16), ("b", 0, 32)]
    client.api.unregister_system_shared_memory()
    client.api.unregister_cuda_shared_memory("a")
    assert client.status() == client.status("b") == [("b", 0, 32)]
    with pytest.raises(InferenceServerException, match="Unable to find cuda shared memory region"):
        client.status("a")
    with pytest.raises(InferenceServerException, match="already in manager"):
        client.api.register_cuda_shared_memory("b", client.owner.allocate("c", 8), 0, 8)


@pytest.mark.parametrize(
    ("model", "answer"),
    [("add_one", [3, 4]), ("in_place", [12, 13]), ("chain", [13, 14]), ("numpy", [4, 6])],
)
def test_a_request_reads_and_writes_only_its_ranges(client, model, answer):
    client.region("in", 20, numbers(5).tobytes())
    client.region("out", 20)
    client.infer(model, 2, ("in", 8, 8), ("out", 12, 4))
    assert client.floats("out").tolist() == [0, *answer, 0, 0]
    assert client.floats("in").tolist() == [0, 1, 2, 3, 4]


def test_regions_mix_with_tensors_in_the_message(client):
    client.region("r", 8, numbers(2).tobytes())
    assert client.infer("where", 2, ("r", 8, 0)).as_numpy("Y").tolist() == [0]
    client.infer("add_one", 2, np.float32([5, 6]), ("r", 8, 0))
    assert client.floats("r").tolist() == [6, 7]


def test_nothing_touches_the_host_between_a_client_and_a_pipeline(client, driver, gpu_env):
    x = numbers(100_000)
    client.region("r", x.nbytes, x.tobytes())
    driver.clear()
    client.infer("chain", x.size, ("r", x.nbytes, 0), ("r", x.nbytes, 0))
    # Only the fake driver keeps a log.
    assert driver.events() == [f"copy {x.nbytes}"] * (2 if is_fake(gpu_env) else 0)
    assert np.array_equal(client.floats("r"), x + 11)


def test_strings_pass_through_regions(client):
    data = serialize_byte_tensor(np.array([b"a", b"bc"], object)).item()
    client.region("r", 64, data)
    client.infer("strings", 2, ("r", len(data), 0), ("r", 32, 32), "BYTES")
    assert client.owner.read("r")[32:45] == b"\2\0\0\0a!\3\0\0\0bc!"


def test_the_cache_goes_by_what_the_region_holds(client, server):
    before = server.statistics("cached").inference_stats.cache_hit.count
    client.region("in", 4)
    client.region("out", 4)
    for x in (1, 2, 1):
        client.owner.write("in", np.float32(x).tobytes())
        client.infer("cached", 1, ("in", 4, 0), ("out", 4, 0))
        assert client.floats("out").tolist() == [x + 1]
    assert server.statistics("cached").inference_stats.cache_hit.count > before


def test_a_bad_registration_is_refused(client):
    good = client.owner.allocate("r", 64)
    for handle, device, size, words in [
        (base64.b64encode(bytes(64)), 0, 64, "failed to open CUDA IPC handle"),
        (base64.b64encode(b"short"), 0, 64, "a handle of 5 bytes"),
        (good, 99, 64, "device_id 99"),
        (good, -1, 64, "device_id -1"),
        (good, 0, 0, "byte_size 0"),
        (good, 0, 1 << 40, "expected at most"),
        (good, 0, 2**63 - 1, "expected at most"),
    ]:
        with refused(words):
            client.api.register_cuda_shared_memory("r", handle, device, size)
    assert client.status() == []


@pytest.mark.parametrize(
    "body",
    [{}, {"raw_handle": "AAAA"}, {"raw_handle": {"b64": "!"}, "device_id": 0, "byte_size": 1}],
)
def test_a_malformed_registration_is_a_400(server, body):
    assert fetch(server, "/v2/cudasharedmemory/region/r/register", body).status == 400


def test_a_bad_range_is_refused(client):
    client.region("r", 16)
    for source, target, words in [
        (("r", 8, 12), None, "Invalid offset"),
        (("r", 8, 16), None, "Invalid offset"),
        (("r", 12, 0), None, "expected 8 bytes"),
        (("nowhere", 8, 0), None, "Unable to find shared memory region"),
        (("r", 8, 0), ("r", 8, 12), "Invalid offset"),
        (("r", 8, 0), ("r", 4, 8), "should be at least 8 bytes"),
    ]:
        with refused(words):
            client.infer("add_one", 2, source, target)
    assert not client.floats("r").any()


def test_only_the_copy_worker_opens_a_region_and_only_while_registered(client, server, gpu_env):
    if not is_fake(gpu_env):
        pytest.skip("only the fake driver's memory can be seen")
    kill(worker_named(server, "gpu-mover"))  # so that it holds nothing from earlier tests
    client.region("r", 8)
    copy_worker = worker_named(server, "gpu-mover")
    assert fake_memory_in(copy_worker) == 1
    client.api.unregister_cuda_shared_memory("r")
    assert fake_memory_in(copy_worker) == 0
    assert "fake-gpu-" not in str(psutil.Process(server.process.pid).memory_maps())


def test_regions_outlive_the_copy_worker(client, server):
    client.region("r", 8, numbers(2).tobytes())
    kill(worker_named(server, "gpu-mover"))
    client.infer("add_one", 2, ("r", 8, 0), ("r", 8, 0))
    assert client.floats("r").tolist() == [1, 2]


def test_an_endpoint_without_shared_memory_refuses_cuda_regions(tmp_path, gpu_env, owner):
    with (
        serve(tmp_path, "--allow-client-shm=false", env=gpu_env) as server,
        server.http_client() as api,
        refused("--allow-client-shm"),
    ):
        api.register_cuda_shared_memory("r", owner.allocate("r", 8), 0, 8)
