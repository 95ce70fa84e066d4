"""A client's mistake is the client's fault on every route, and behind every kind of graph."""

import json
import struct

import grpc
import pytest
from harness import serve, write_chain, write_model
from inference_graphs import chain, graph, write_graphs
from pipelines import write_pipelines
from tritonclient.grpc import service_pb2
from wire import SERVICE, Http, fetch, post

from pyruntime import _core

CONFIG = """
input { name: "X" data_type: TYPE_INT8 dims: [-1] }
input { name: "S" data_type: TYPE_STRING dims: [-1] optional: true }
output { name: "Y" data_type: TYPE_INT8 dims: [-1] }
"""

# What gets past the server's checks ends the worker, which is no fault of the client's.
UNREACHED = """
import os

class TritonPythonModel:
    def execute(self, requests):
        os._exit(1)
"""

TARGETS = ["model", "ensemble", "kserve", "seldon"]
X = ("X", "INT8", [1], b"1")
# Each is a request's tensors: name, datatype, shape and bytes.
BAD_TENSORS = {
    "negative": [("X", "INT8", [-1], b"1")],
    "huge": [("X", "INT8", [2**62], b"1")],
    "overflowing": [("X", "INT8", [2**32, 2**32], b"")],
    "too few bytes": [("X", "INT8", [2], b"1")],
    "too many bytes": [("X", "INT8", [1], b"12")],
    "repeated": [X, X],
    "long prefix": [X, ("S", "BYTES", [1], struct.pack("<I", 2**32 - 1))],
    "cut prefix": [X, ("S", "BYTES", [1], b"\1\0")],
    "missing strings": [X, ("S", "BYTES", [2**40], bytes(4))],
}
BAD_VALUES = ["[128]", "[1e400]", f"[{'9' * 5000}]", '["a"]', "[null]", "[1", "[" * 5000]
BAD_NAMES = ["..", "../model", "a\0b", "x" * 5000, "absent"]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    root = tmp_path_factory.mktemp("bad-input")
    write_model(root / "models", "model", CONFIG, UNREACHED)
    write_chain(root / "models", "ensemble", ["model"], CONFIG.replace('input { name: "S"', "#"))
    pipeline = "{steps: [{name: model}], output: {steps: [model]}}"
    flags = [
        f"--graph={write_graphs(root / 'kserve.yaml', graph('kserve', chain('model')))}",
        write_pipelines(root / "seldon.yaml", {"seldon": pipeline}),
        *("--model-control-mode=explicit", "--load-model=*", "--allow-model-upload=true"),
    ]
    return lambda *more: serve(root / "models", *flags, *more)


@pytest.fixture(scope="module")
def server(start):
    with start() as running:
        yield running


@pytest.fixture(scope="module", params=["native", "grpcio"])
def status_of(request, start, server):
    def using(address):
        with grpc.insecure_channel(address) as channel:

            def call(method, message):
                with pytest.raises(grpc.RpcError) as refusal:
                    channel.unary_unary(SERVICE + method)(message, timeout=30)
                return refusal.value.code().name

            yield call

    if request.param == "native" or not hasattr(_core, "GrpcSession"):
        yield from using(server.grpc)
    else:
        with start("--grpc-transport=grpcio") as other:
            yield from using(other.grpc)


@pytest.mark.parametrize("target", TARGETS)
def test_bad_tensors_are_refused_over_http(server, target):
    for mistake, tensors in BAD_TENSORS.items():
        inputs = [
            {"name": n, "datatype": t, "shape": s, "parameters": {"binary_data_size": len(data)}}
            for n, t, s, data in tensors
        ]
        head = json.dumps({"inputs": inputs}).encode()
        body = head + b"".join(tensor[3] for tensor in tensors)
        with Http(server.http) as client:
            size = f"Inference-Header-Content-Length: {len(head)}"
            reply = client.send(post(f"/v2/models/{target}/infer", body, size)).reply()
        assert reply.status == 400, (mistake, reply.body)


@pytest.mark.parametrize("target", TARGETS)
def test_bad_tensors_are_refused_over_grpc(status_of, target):
    for mistake, tensors in BAD_TENSORS.items():
        request = service_pb2.ModelInferRequest(model_name=target)
        for name, datatype, shape, data in tensors:
            request.inputs.add(name=name, datatype=datatype, shape=shape)
            request.raw_input_contents.append(data)
        # What a pipeline's step refuses is UNKNOWN, as in Seldon.
        expected = "UNKNOWN" if (target, mistake) == ("seldon", "repeated") else "INVALID_ARGUMENT"
        assert status_of("ModelInfer", request.SerializeToString()) == expected, mistake


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("path", "body"),
    [
        (
            "/v2/models/%s/infer",
            '{"inputs":[{"name":"X","datatype":"INT8","shape":[1],"data":%s}]}',
        ),
        ("/v2/models/%s/generate", '{"X": %s}'),
        ("/v2/models/%s/generate_stream", '{"X": %s}'),
        ("/v1/models/%s:predict", '{"inputs": {"X": %s}}'),
    ],
)
def test_bad_values_are_refused_in_every_json_protocol(server, target, path, body):
    for values in BAD_VALUES:
        reply = fetch(server.http, path % target, (body % values).encode())
        assert reply.status == 400, (values[:20], reply.body)


@pytest.mark.parametrize("name", BAD_NAMES, ids=lambda name: repr(name[:10]))
def test_a_bad_name_is_the_clients_fault_on_every_route(server, status_of, name):
    quoted = "".join(f"%{byte:02x}" for byte in name.encode())
    for path in ("v2/models/@", "v2/models/@/config", "v2/models/@/stats", "v2/pipelines/@"):
        assert fetch(server.http, "/" + path.replace("@", quoted)).status in (400, 404), path
    for path in ("v2/models/@/infer", "v1/models/@:predict", "v2/repository/models/@/load"):
        assert fetch(server.http, "/" + path.replace("@", quoted), b"{}").status in (400, 404), path
    load = service_pb2.RepositoryModelLoadRequest(model_name=name).SerializeToString()
    assert status_of("RepositoryModelLoad", load) == "INVALID_ARGUMENT"
    metadata = service_pb2.ModelMetadataRequest(name=name).SerializeToString()
    assert status_of("ModelMetadata", metadata) == "NOT_FOUND"


@pytest.mark.parametrize("names", [["a", "a/b"], ["a/b", "a"], ["a/b/c", "a/b/c/d/e"], ["a" * 256]])
def test_an_upload_whose_names_cannot_be_files_is_the_clients_fault(server, names):
    order = {"parameters": {"config": "{}"} | {f"file:{name}": "" for name in names}}
    reply = fetch(server.http, "/v2/repository/models/sent/load", json.dumps(order).encode())
    assert reply.status == 400, reply.body


def test_a_control_message_that_is_cut_short_or_too_deep_is_refused(status_of):
    for method in ("RepositoryModelLoad", "SystemSharedMemoryRegister", "TraceSetting"):
        for message in (b"\x12\x04ab", b"\x7b" * 100_000):
            assert status_of(method, message) == "INVALID_ARGUMENT"
