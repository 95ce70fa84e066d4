"""Messages that are too large to be read, decoded or written in one turn of the event loop."""

import grpc
import numpy as np
import pytest
from certificates import self_signed
from harness import serve, signature, write_model
from tritonclient.grpc import service_pb2, service_pb2_grpc

ECHO = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [
            pb_utils.InferenceResponse(
                [pb_utils.Tensor(x.name().lower(), x.as_numpy()) for x in request.inputs()]
            )
            for request in requests
        ]
"""


@pytest.fixture(scope="module", params=["plain", "tls", "gzip"])
def stub(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    write_model(root / "models", "echo", signature("ABC", "abc", datatype="INT16"), ECHO)
    certificate, key = self_signed(root)
    tls = ["--grpc-use-ssl=true", f"--grpc-server-cert={certificate}", f"--grpc-server-key={key}"]
    compression = grpc.Compression.Gzip if request.param == "gzip" else None
    options = [("grpc.max_receive_message_length", -1)]
    flags = {"tls": tls, "gzip": ["--grpc-infer-response-compression-level=low"]}
    with serve(root / "models", *flags.get(request.param, [])) as server:
        if request.param == "tls":
            credentials = grpc.ssl_channel_credentials(certificate.read_bytes())
            channel = grpc.secure_channel(
                server.grpc.replace("127.0.0.1", "localhost"), credentials, options
            )
        else:
            channel = grpc.insecure_channel(server.grpc, options, compression)
        with channel:
            yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def arrays_of(*sizes):
    random = np.random.default_rng(sizes)
    return [random.integers(-30_000, 30_000, size, np.int16) for size in sizes]


def ask(arrays, is_raw=True):
    request = service_pb2.ModelInferRequest(model_name="echo")
    for name, x in zip("ABC", arrays, strict=True):
        tensor = request.inputs.add(name=name, datatype="INT16", shape=x.shape)
        if is_raw:
            request.raw_input_contents.append(x.tobytes())
        else:
            tensor.contents.int_contents.extend(x.tolist())
    return request


def is_echo(response, arrays):
    return list(response.raw_output_contents) == [x.tobytes() for x in arrays]


@pytest.mark.parametrize("sizes", [(9000, 3, 20_000), (700_001, 0, 2_000_003)])
def test_several_large_tensors_come_back_as_they_went(stub, sizes):
    arrays = arrays_of(*sizes)
    assert is_echo(stub.ModelInfer(ask(arrays)), arrays)


def test_long_typed_contents_are_read_and_checked(stub):
    arrays = arrays_of(50_000, 1, 60_000)
    request = ask(arrays, is_raw=False)
    assert is_echo(stub.ModelInfer(request), arrays)

    request.inputs[2].contents.int_contents[59_999] = 40_000
    with pytest.raises(grpc.RpcError, match="input 'C': element 59999: expected an integer"):
        stub.ModelInfer(request)
    request.inputs[0].shape[0] += 1
    with pytest.raises(grpc.RpcError, match="input 'A': expected 50001 elements"):
        stub.ModelInfer(request)


def test_a_stream_that_sends_ahead_gets_every_answer_in_order(stub):
    sizes = [(1_500_000, 1, 900_000), (1, 2, 3), (5, 1_200_000, 7), (9000, 9001, 9002)]
    sent = [arrays_of(*one) for one in sizes] * 2
    replies = list(stub.ModelStreamInfer(map(ask, sent), timeout=50))
    assert all(is_echo(one.infer_response, x) for one, x in zip(replies, sent, strict=True))


def test_calls_that_share_a_connection_do_not_mix_their_tensors(stub):
    sent = [arrays_of(size, 5, size + 1) for size in (1, 600_000, 10_000, 900_000, 2)]
    calls = [stub.ModelInfer.future(ask(arrays)) for arrays in sent]
    assert all(is_echo(call.result(50), x) for call, x in zip(calls, sent, strict=True))
