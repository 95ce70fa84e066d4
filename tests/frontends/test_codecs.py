"""Seeded tensors of every type through the real server, in every encoding.

The oracles are other people's codecs: protobuf, json and tritonclient.
"""

import http.client
import json
from dataclasses import dataclass

import grpc
import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from harness import infer_inputs, serve, write_model
from tensors import LISTABLE, TYPES, listed, random_array, raw
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

SEEDS = range(40)
HEADER_LENGTH = "Inference-Header-Content-Length"

ECHO = """
import json
import triton_python_backend_utils as pb_utils

def echo(tensor):
    name = tensor.name() + "_OUT"
    if tensor.name() == "BF16":
        return pb_utils.Tensor.from_dlpack(name, tensor)
    return pb_utils.Tensor(name, tensor.as_numpy())

class TritonPythonModel:
    def execute(self, requests):
        return [
            pb_utils.InferenceResponse(
                [echo(tensor) for tensor in request.inputs()],
                parameters=json.loads(request.parameters()),
            )
            for request in requests
        ]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The model `echo` has an optional input named for each type, and returns its parameters."""
    config = ""
    for name in TYPES:
        kind = f"data_type: TYPE_{name.replace('BYTES', 'STRING')} dims: [-1, -1]"
        config += f'input {{ name: "{name}" {kind} optional: true }}\n'
        config += f'output {{ name: "{name}_OUT" {kind} }}\n'
    repository = tmp_path_factory.mktemp("models")
    write_model(repository, "echo", config, ECHO)
    with serve(repository) as running:
        yield running


@pytest.fixture
def call(server):
    """Sends a ModelInferRequest, or bytes in its place."""
    with grpc.insecure_channel(server.grpc) as channel:
        method = channel.unary_unary(
            "/inference.GRPCInferenceService/ModelInfer",
            response_deserializer=ModelInferResponse.FromString,
        )
        yield lambda sent: method(sent if isinstance(sent, bytes) else sent.SerializeToString())


@dataclass
class Reply:
    status: int
    json: dict
    binary: bytes


def post(server, request, binary=None, **style):
    body = request if isinstance(request, bytes) else json.dumps(request, **style).encode()
    headers = {} if binary is None else {HEADER_LENGTH: len(body)}
    connection = http.client.HTTPConnection(server.http)
    try:
        connection.request("POST", "/v2/models/echo/infer", body + (binary or b""), headers)
        reply = connection.getresponse()
        content = reply.read()
    finally:
        connection.close()
    split = int(reply.getheader(HEADER_LENGTH, len(content)))
    return Reply(reply.status, json.loads(content[:split]), content[split:])


def random_arrays(seed, datatypes, is_text=False):
    rng = np.random.default_rng(seed)
    chosen = rng.permutation(list(datatypes))[: rng.integers(1, len(datatypes) + 1)]
    return {str(datatype): random_array(rng, datatype, is_text) for datatype in chosen}


def described(arrays):
    return [{"name": name, "datatype": name, "shape": a.shape} for name, a in arrays.items()]


def echoed(arrays):
    return {f"{name}_OUT": (name, list(a.shape), raw(a)) for name, a in arrays.items()}


def grpc_outputs(response):
    pairs = zip(response.outputs, response.raw_output_contents, strict=True)
    return {out.name: (out.datatype, list(out.shape), data) for out, data in pairs}


def http_outputs(reply):
    assert reply.status == 200, reply.json
    outputs, rest = {}, reply.binary
    for out in reply.json["outputs"]:
        if "data" not in out:
            size = out["parameters"]["binary_data_size"]
            data, rest = rest[:size], rest[size:]
        elif out["datatype"] == "BYTES":
            data = raw(np.array([element.encode() for element in out["data"]], object))
        else:
            data = raw(np.array(out["data"], TYPES[out["datatype"]][0]))
        outputs[out["name"]] = (out["datatype"], out["shape"], data)
    assert rest == b""
    return outputs


def test_grpc_raw_contents_come_back_bit_for_bit(call):
    for seed in SEEDS:
        arrays = random_arrays(seed, TYPES)
        contents = [raw(array) for array in arrays.values()]
        request = ModelInferRequest(
            model_name="echo", inputs=described(arrays), raw_input_contents=contents
        )

        assert grpc_outputs(call(request)) == echoed(arrays), seed


def test_grpc_typed_contents_come_back_as_raw(call):
    for seed in SEEDS:
        arrays = random_arrays(seed, LISTABLE, is_text=True)
        inputs = described(arrays)
        for tensor, (name, array) in zip(inputs, arrays.items(), strict=True):
            tensor["contents"] = {TYPES[name][1]: array.ravel().tolist()}

        response = call(ModelInferRequest(model_name="echo", inputs=inputs))

        assert grpc_outputs(response) == echoed(arrays), seed


@pytest.mark.parametrize("is_nested", [False, True], ids=["flat", "nested"])
def test_json_data_comes_back_bit_for_bit(server, is_nested):
    styles = [{}, {"sort_keys": True}, {"ensure_ascii": False, "indent": 1}]
    for seed in SEEDS:
        arrays = random_arrays(seed, LISTABLE, is_text=True)
        inputs = described(arrays)
        for tensor, array in zip(inputs, arrays.values(), strict=True):
            tensor["data"] = listed(array if is_nested else array.ravel()).tolist()

        reply = post(server, {"inputs": inputs}, **styles[seed % len(styles)])

        assert http_outputs(reply) == echoed(arrays), seed


def test_json_floats_are_narrowed_from_doubles_and_widened_back(server):
    rng = np.random.default_rng(0)
    doubles = rng.normal(size=(100, 1000)) * 10.0 ** rng.integers(-8, 20, size=(100, 1))
    tensor = {"name": "FP32", "datatype": "FP32", "shape": doubles.shape, "data": doubles.tolist()}

    (output,) = post(server, {"inputs": [tensor]}).json["outputs"]

    assert output["data"] == doubles.astype(np.float32).ravel().tolist()


def test_http_binary_data_comes_back_bit_for_bit(server):
    for seed in SEEDS:
        arrays = random_arrays(seed, TYPES)
        contents = [raw(array) for array in arrays.values()]
        inputs = described(arrays)
        for tensor, data in zip(inputs, contents, strict=True):
            tensor["parameters"] = {"binary_data_size": len(data)}
        request = {"inputs": inputs, "parameters": {"binary_data_output": True}}

        assert http_outputs(post(server, request, b"".join(contents))) == echoed(arrays), seed


def test_tritonclient_mixes_json_and_binary_tensors(server):
    rng = np.random.default_rng(0)
    with server.http_client() as client:
        for seed in SEEDS:
            arrays = random_arrays(seed, LISTABLE, is_text=True)
            inputs = infer_inputs(tritonclient.http, arrays)
            for tensor, array in zip(inputs, arrays.values(), strict=True):
                tensor.set_data_from_numpy(array, binary_data=rng.random() < 0.5)
            outputs = [
                tritonclient.http.InferRequestedOutput(
                    f"{name}_OUT", binary_data=name == "BYTES" or rng.random() < 0.5
                )
                for name in arrays
            ]

            result = client.infer("echo", inputs, outputs=outputs)

            for name, array in arrays.items():
                np.testing.assert_array_equal(result.as_numpy(f"{name}_OUT"), array, str(seed))


def test_model_sees_only_the_clients_own_parameters(server):
    own = {"text": 'é"\n😀', "count": -3, "flag": True, "scale": 2.0}
    options = {"parameters": own, "priority": 1, "timeout": 10**9, "request_id": "é\n"}
    arrays = {"INT8": np.ones((1, 1), np.int8)}

    with server.http_client() as client:
        inputs = infer_inputs(tritonclient.http, arrays)
        over_http = client.infer("echo", inputs, **options).get_response()
    with server.grpc_client() as client:
        inputs = infer_inputs(tritonclient.grpc, arrays)
        over_grpc = client.infer("echo", inputs, **options).get_response()

    assert over_http["id"] == over_grpc.id == "é\n"
    assert over_http["parameters"] == own
    assert {k: v.ListFields()[0][1] for k, v in over_grpc.parameters.items()} == own


@pytest.mark.parametrize(
    ("datatype", "shape", "elements", "words"),
    [
        ("INT8", [1, 1], [300], "from -128 to 127"),
        ("UINT16", [1, 1], [65536], "from 0 to 65535"),
        ("FP32", [1, 2], [1], "expected 2 elements"),
        ("FP32", [1, 1], [1, 2], "expected 1 elements"),
        ("FP32", [2**20, 2**20], [1], f"expected {2**40} elements"),
        ("FP32", [2**40, 2**40], [1], "too large"),
        ("FP32", [-1, 1], [1], "negative"),
        ("FP32", [1] * 33, [1], "at most 32 dimensions"),
    ],
)
def test_bad_tensor_is_refused_by_name(server, call, datatype, shape, elements, words):
    tensor = {"name": datatype, "datatype": datatype, "shape": shape}
    typed = tensor | {"contents": {TYPES[datatype][1]: elements}}

    reply = post(server, {"inputs": [tensor | {"data": elements}]})
    with pytest.raises(grpc.RpcError) as refusal:
        call(ModelInferRequest(model_name="echo", inputs=[typed]))

    assert reply.status == 400
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    for message in (reply.json["error"], refusal.value.details()):
        assert f"input '{datatype}'" in message
        assert words in message


@pytest.mark.parametrize(
    ("datatype", "data", "words"),
    [
        ("FP32", b"123", "expected 4 bytes"),
        ("BYTES", b"\xff\xff\xff\xffab", "claims 4294967295 bytes"),
        ("BYTES", b"\0" * 8, "expected 1 BYTES elements, got 2"),
    ],
)
def test_raw_bytes_that_do_not_fit_the_shape_are_refused(server, call, datatype, data, words):
    tensor = {"name": datatype, "datatype": datatype, "shape": [1, 1]}

    reply = post(
        server, {"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]}, data
    )
    with pytest.raises(grpc.RpcError, match=words) as refusal:
        call(ModelInferRequest(model_name="echo", inputs=[tensor], raw_input_contents=[data]))

    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert reply.status == 400
    assert words in reply.json["error"]


@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b'{"inputs": [', b'{"inputs": \xff\xfe}', b'{"a":' * 100_000],
    ids=["empty", "array", "truncated", "not-utf8", "deep"],
)
def test_malformed_json_is_a_400(server, body):
    reply = post(server, body)

    assert reply.status == 400
    assert "JSON" in reply.json["error"]


@pytest.mark.parametrize("message", [b"\x0a\x04ec", b"\xff" * 20, b"\x0a\x01\xff"])
def test_malformed_protobuf_is_an_invalid_argument(call, message):
    with pytest.raises(grpc.RpcError) as refusal:
        call(message)

    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_output_that_json_cannot_hold_is_a_400_that_says_to_use_binary(server):
    datatype, data = "BYTES", b"\1\0\0\0\xff"
    tensor = {"name": datatype, "datatype": datatype, "shape": [1, 1]}

    reply = post(
        server, {"inputs": [tensor | {"parameters": {"binary_data_size": len(data)}}]}, data
    )

    assert reply.status == 400
    assert f"output '{datatype}_OUT'" in reply.json["error"]
    assert "binary_data" in reply.json["error"]
