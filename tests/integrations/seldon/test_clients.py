"""What Seldon's and MLServer's clients send: headers, tensor parameters and repeated names."""

import json
import math
import os

import grpc
import pytest
from harness import ECHO_MODEL, X_TO_Y, serve, write_expression, write_model
from pipelines import write_pipelines
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import shared_memory
from wire import Http, Http2, infer_json, infer_message, post, post_infer

from pyruntime import _core

HEADERS = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        texts = [np.array([json.dumps(request.headers())], object) for request in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("H", text)]) for text in texts]
"""
PYTHON = 'backend: "python"\n'
PIPELINES = {
    "watched": "{steps: [{name: headers}], output: {steps: [headers]}}",
    "failing": "{steps: [{name: broken}], output: {steps: [broken]}}",
}


@pytest.fixture(scope="module")
def arguments(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, expression in {"add_one": "x + 1", "add.two": "x + 2", "broken": "1 / 0"}.items():
        write_expression(root, name, expression, PYTHON + X_TO_Y)
    write_model(root, "echo", PYTHON, ECHO_MODEL)
    write_model(root, "headers", PYTHON, HEADERS)
    graphs = write_pipelines(tmp_path_factory.mktemp("graphs") / "all.yaml", PIPELINES)
    return root, graphs, "--disable-auto-complete-config"


@pytest.fixture(scope="module")
def server(arguments):
    with serve(*arguments) as running:
        yield running


@pytest.fixture(scope="module", params=["native", "grpcio"])
def stub(request, arguments, server):
    if request.param == "grpcio":
        with (
            serve(*arguments, "--grpc-transport=grpcio") as other,
            grpc.insecure_channel(other.grpc) as to,
        ):
            yield service_pb2_grpc.GRPCInferenceServiceStub(to)
    elif hasattr(_core, "GrpcSession"):
        with grpc.insecure_channel(server.grpc) as to:
            yield service_pb2_grpc.GRPCInferenceServiceStub(to)
    else:
        pytest.skip("built without libnghttp2")


@pytest.fixture(params=["unary", "stream"])
def infer(request, stub):
    def streamed(message, metadata=()):
        (reply,) = stub.ModelStreamInfer(iter([message]), metadata=metadata)
        assert reply.error_message == ""
        return reply.infer_response

    return stub.ModelInfer if request.param == "unary" else streamed


@pytest.fixture
def http(server):
    with Http(server.http) as client:
        yield client


def echo(http, inputs, **fields):
    body = json.dumps({"inputs": inputs, **fields}).encode()
    return http.send(post("/v2/models/echo/infer", body)).reply()


def typed(name, value, **fields):
    contents = {"fp32_contents": [value]}
    return {"name": name, "datatype": "FP32", "shape": [1], "contents": contents, **fields}


@pytest.mark.parametrize("header", ["add.two", "add.two.model", "add.two.pipeline"])
def test_seldon_model_must_name_the_paths_model(http, header):
    def replies(name):
        get = f"GET /v2/models/{name}{{}} HTTP/1.1\r\nseldon-model: {header}\r\n\r\n".format
        infer = post_infer(name, [1], f"Seldon-Model: {header} ")
        return [http.send(one).reply() for one in (infer, get("/ready").encode(), get("").encode())]

    answer, ready, metadata = replies("add.two")
    assert (answer.y(), ready.status, metadata.json()["name"]) == ([3], 200, "add.two")
    for name in ("add_one", "dummy/versions/9", "add"):
        for reply in replies(name):
            assert (reply.status, f"Seldon-Model is '{header}'" in reply.json()["error"]) == (
                400,
                True,
            )


def test_seldon_model_may_be_empty_and_keeps_the_paths_version(http):
    assert http.send(post_infer("add_one", [1], "Seldon-Model:")).reply().y() == [2]

    versioned = post_infer("add_one/versions/9", [1], "Seldon-Model: add_one")
    assert http.send(versioned).reply().status == 404


def test_a_query_is_not_read_as_the_path(http):
    reply = http.send(post("http://localhost?/v2/models/add_one/infer", infer_json([1]))).reply()

    assert reply.status == 404


def test_a_trailer_does_not_choose_the_model(http):
    head, body = post_infer("add_one", [1]).split(b"\r\n\r\n")
    start = head.split(b"\r\n")[0] + b"\r\nTransfer-Encoding: chunked\r\n\r\n"
    chunks = b"%x\r\n%b\r\n0\r\nSeldon-Model: add.two\r\n\r\n" % (len(body), body)

    assert http.send(start + chunks).reply().y() == [2]


def own(headers):
    return [(name.lower(), value) for name, value in headers if name.lower().startswith("x-")]


def test_a_plain_model_neither_gets_headers_nor_sends_them_back(http):
    reply = http.send(post_infer("headers", [1], "X-User: ann")).reply()

    assert (reply.y(), own(reply.headers.items())) == (["{}"], [])


@pytest.mark.parametrize("offer", [[], ["Connection: Upgrade", "Upgrade: h2c"]])
def test_a_pipelines_steps_get_the_headers_and_they_come_back(http, offer):
    sent = ["X-User: ann", "Cookie: secret", "X-User: bob ", "X-Request-Id: 7", *offer]

    reply = http.send(post_infer("watched", [1], *sent)).reply()

    assert json.loads(reply.y()[0]) == {"x-user": "ann, bob", "x-request-id": "7"}
    assert own(reply.headers.items()) == [
        ("x-user", "ann"),
        ("x-user", "bob"),
        ("x-request-id", "7"),
    ]
    assert "Cookie" not in reply.headers


def test_each_request_to_a_pipeline_is_given_an_id_even_if_it_fails(http):
    good = http.send(post_infer("watched", [1], "X-Request-Id:")).reply()
    bad = http.send(post_infer("failing", [1])).reply()

    (first,), (second,) = (one.headers.get_all("x-request-id") for one in (good, bad))
    assert json.loads(good.y()[0]) == {"x-request-id": first}
    assert (bad.status, len({"", first, second})) == (400, 3)


def ask(model):
    return service_pb2.ModelInferRequest(model_name=model, inputs=[typed("X", 1)])


def seen(response):
    return json.loads(response.raw_output_contents[0][4:])


def test_a_pipelines_steps_get_the_metadata_and_it_comes_back(stub):
    sent = [("x-user", "ann"), ("x-user", "bob"), ("x-blob-bin", b"\xff"), ("token", "secret")]

    response, call = stub.ModelInfer.with_call(ask("watched"), metadata=sent)

    *echoed, (name, made) = own(call.initial_metadata())
    assert (echoed, name) == (sent[:2], "x-request-id")
    assert seen(response) == {"x-user": "ann, bob", "x-request-id": made}
    assert own(stub.ModelInfer.with_call(ask("echo"), metadata=sent)[1].initial_metadata()) == []


def test_a_failed_grpc_call_has_its_request_id(stub):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(ask("failing"), metadata=[("x-request-id", "7")])

    assert caught.value.code() == grpc.StatusCode.UNKNOWN
    assert own(caught.value.trailing_metadata()) == [("x-request-id", "7")]


def test_each_request_of_a_stream_has_its_metadata_and_an_id_of_its_own(stub):
    replies = stub.ModelStreamInfer(iter([ask("watched")] * 2), metadata=[("x-user", "ann")])

    first, second = (seen(reply.infer_response) for reply in replies)

    assert first["x-user"] == second["x-user"] == "ann"
    assert first["x-request-id"] != second["x-request-id"]


def test_too_much_metadata_is_refused_only_by_a_pipeline(native_server):
    with Http2(native_server.grpc) as client:

        def call(model, count):
            metadata = {f"x-{i}": "a" * 1000 for i in range(count)}
            return client.reply(client.call(infer_message(model, [1]), headers=metadata))

        assert call("add_one", 70).y() == [2]
        assert call("watched", 60).headers[b"x-59"] == b"a" * 1000
        assert "longer than the limit" in call("watched", 70).status()[1]


def test_seldon_model_names_the_model_of_a_message_that_names_no_other(infer):
    for name in ("", "add.two"):
        response = infer(ask(name), metadata=[("seldon-model", "add.two.pipeline")])

        assert response.model_name == "add.two"


def test_seldon_model_must_not_contradict_the_message(stub):
    metadata = [("seldon-model", "add.two")]
    for method, message in (
        (stub.ModelInfer, ask("add_one")),
        (stub.ModelReady, service_pb2.ModelReadyRequest(name="add_one")),
        (stub.ModelMetadata, service_pb2.ModelMetadataRequest(name="add_one")),
    ):
        with pytest.raises(grpc.RpcError, match=r"Seldon-Model is 'add\.two'") as caught:
            method(message, metadata=metadata)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT

    large = ask("add_one")
    large.id = "a" * 100_000
    messages = iter([ask("add_one"), large, ask("")])
    *refused, answered = stub.ModelStreamInfer(messages, metadata=metadata)
    assert ["Seldon-Model" in one.error_message for one in refused] == [True, True]
    assert answered.infer_response.model_name == "add.two"


def test_seldon_model_chooses_whose_readiness_and_metadata(stub):
    metadata = [("seldon-model", "add_one.model")]

    assert stub.ModelReady(service_pb2.ModelReadyRequest(), metadata=metadata).ready
    described = stub.ModelMetadata(service_pb2.ModelMetadataRequest(), metadata=metadata)
    assert described.name == "add_one"


def test_repeated_names_and_their_parameters_survive_grpc(infer):
    inputs = [
        typed(name, place, parameters={"place": {"int64_param": place}})
        for place, name in enumerate("ABA")
    ]

    reply = infer(service_pb2.ModelInferRequest(model_name="echo", inputs=inputs))

    places = [(out.name, out.parameters["place"].int64_param) for out in reply.outputs]
    assert places == [("A", 0), ("B", 1), ("A", 2)]
    assert list(reply.raw_output_contents) == [b"\0\0\0\0", b"\0\0\x80\x3f", b"\0\0\0\x40"]


def test_repeated_names_and_their_parameters_survive_json(http):
    inputs = [
        {"name": name, "datatype": "INT8", "shape": [1], "parameters": {"at": at}, "data": [at]}
        for at, name in enumerate("ABA")
    ]

    assert echo(http, inputs).json()["outputs"] == inputs


def test_repeated_names_survive_binary_data(http):
    tensors = [
        {"name": "A", "datatype": "UINT8", "shape": [size], "parameters": parameters}
        for size in (2, 1)
        for parameters in [{"content_type": "np", "binary_data_size": size}]
    ]
    head = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()
    size = f"Inference-Header-Content-Length: {len(head)}"

    reply = http.send(post("/v2/models/echo/infer", head + b"abc", size)).reply()

    assert (json.loads(reply.body[:-3])["outputs"], reply.body[-3:]) == (tensors, b"abc")


def test_a_repeated_name_is_refused_in_shared_memory(server, http):
    name = f"repeated_{os.getpid()}"
    region = shared_memory.create_shared_memory_region(name, f"/{name}", 8)
    tensor = {"name": "A", "datatype": "INT8", "shape": [1], "data": [1]}
    place = {"shared_memory_region": name, "shared_memory_byte_size": 8}
    try:
        with server.grpc_client() as client:
            client.register_system_shared_memory(name, f"/{name}", 8)
        reply = echo(http, [tensor] * 2, outputs=[{"name": "A", "parameters": place}])
    finally:
        shared_memory.destroy_shared_memory_region(region)

    assert "several outputs have this name" in reply.json()["error"]


def test_mlservers_nulls_nested_data_and_raw_numbers_are_read(http):
    def tensor(datatype, shape, data, kind):
        parameters = {"content_type": kind, "headers": None}
        described = {"name": "A", "shape": shape, "datatype": datatype}
        return described | {"data": data, "parameters": parameters}

    inputs = [tensor("FP64", [1, 2], [[1, None]], "np"), tensor("BYTES", [2], [20, -0.5], "raw")]

    reply = echo(http, inputs, id=None, outputs=None, parameters={"headers": None})

    numbers, texts = reply.json()["outputs"]
    assert (numbers["data"][0], math.isnan(numbers["data"][1])) == (1, True)
    assert (texts["data"], texts["parameters"]) == (["20", "-0.5"], {"content_type": "raw"})


@pytest.mark.parametrize(
    ("datatype", "element", "parameters"),
    [("FP32", None, {}), ("BYTES", 1, {}), ("INT32", None, {"content_type": "np"})],
)
def test_those_liberties_need_a_content_type(http, datatype, element, parameters):
    tensor = {"name": "A", "datatype": datatype, "shape": [1], "data": [element]}

    reply = echo(http, [tensor | {"parameters": parameters}])

    assert reply.status == 400
    assert f"for {datatype}" in reply.json()["error"]
