"""What a gRPC call's metadata asks for: compression, and request parameters."""

import asyncio
import gzip
import json
import queue
import struct
import zlib

import numpy as np
import pytest
from harness import X_TO_TEXT, infer_inputs, serve, write_expression
from tritonclient import grpc as triton
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException
from wire import Http2, infer_message

from pyruntime import _core
from pyruntime.frontends.grpc.native import inflate


@pytest.fixture(scope="module", params=["native", "grpcio"])
def flagged_server(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_expression(root, "add_one", "x + 1")
    write_expression(root, "parameters", "np.array([request.parameters()], object)", X_TO_TEXT)
    with serve(
        root,
        f"--grpc-transport={request.param}",
        "--grpc-header-forward-pattern=^X-|priority",
        "--grpc-infer-response-compression-level=low",
    ) as running:
        yield running


def stream_results(server, model, arrays, **options):
    results = queue.SimpleQueue()
    with server.grpc_client() as client:
        client.start_stream(lambda result, error: results.put(error or result), **options)
        for x in arrays:
            client.async_stream_infer(model, infer_inputs(triton, {"X": x}))
        client.stop_stream()
    return [results.get_nowait().as_numpy("Y") for _ in arrays]


def compressed(message):
    return struct.pack(">BI", 1, len(message)) + message


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_calls_of_any_size_get_their_answers(flagged_server, algorithm):
    arrays = [np.arange(size, dtype=np.float32) % 7 for size in (500_000, 1, 1000, 20_000, 2)]
    streamed = stream_results(flagged_server, "add_one", arrays, compression_algorithm=algorithm)
    for x, y in zip(arrays, streamed, strict=True):
        np.testing.assert_array_equal(y, x + 1)
        unary = flagged_server.infer("add_one", x, compression_algorithm=algorithm)
        np.testing.assert_array_equal(unary["Y"], x + 1)


@pytest.mark.parametrize(
    ("accepted", "decompress"), [("gzip", gzip.decompress), ("deflate", zlib.decompress)]
)
def test_a_reply_is_compressed_as_the_client_accepts(flagged_server, accepted, decompress):
    with Http2(flagged_server.grpc) as client:
        headers = {"grpc-accept-encoding": f"identity,{accepted}"}
        reply = client.reply(client.call(infer_message("add_one", np.zeros(5000)), headers=headers))
    assert (reply.headers[b"grpc-encoding"], reply.data[0]) == (accepted.encode(), 1)
    response = service_pb2.ModelInferResponse.FromString(decompress(reply.data[5:]))
    assert response.raw_output_contents[0] == np.ones(5000, np.float32).tobytes()


def test_a_reply_is_plain_unless_both_sides_agree(flagged_server, server):
    for target, accepted in ((flagged_server, "identity"), (server, "gzip")):
        with Http2(target.grpc) as client:
            headers = {"grpc-accept-encoding": accepted}
            stream = client.call(infer_message("add_one", np.zeros(5000)), headers=headers)
            assert client.reply(stream).y().sum() == 5000


def test_any_method_takes_a_compressed_message(grpc_server):
    message = gzip.compress(service_pb2.ModelReadyRequest(name="add_one").SerializeToString())
    with Http2(grpc_server.grpc) as client:
        stream = client.call(compressed(message), "ModelReady", {"grpc-encoding": "gzip"})
        assert service_pb2.ModelReadyResponse.FromString(bytes(client.reply(stream).data[5:])).ready


@pytest.mark.parametrize(
    ("message", "encoding", "code", "explanation"),
    [
        (b"plain words", "gzip", 3, "not valid gzip"),
        (zlib.compress(b"message")[:-2], "deflate", 3, "cut short"),
        (zlib.compress(b"message") + b"more", "deflate", 3, "4 bytes follow"),
        (b"", "snappy", 12, "use gzip or deflate"),
        (b"", "identity", 13, "marked as compressed"),
    ],
)
def test_bad_compression_fails_only_its_call(native_server, message, encoding, code, explanation):
    with Http2(native_server.grpc) as client:
        stream = client.call(compressed(message), headers={"grpc-encoding": encoding})
        found, details = client.reply(stream).status()
        assert found == code
        assert explanation in details
        assert client.reply(client.call(infer_message("add_one", [1]))).y() == [2]


@pytest.mark.parametrize("limit", [100, 1 << 20])
def test_the_size_limit_applies_to_the_inflated_message(limit):
    assert asyncio.run(inflate(gzip.compress(bytes(limit)), "gzip", limit)) == bytes(limit)
    with pytest.raises(_core.Error, match=f"limit of {limit} bytes"):
        asyncio.run(inflate(gzip.compress(bytes(limit + 1)), "gzip", limit))


def test_matching_metadata_become_parameters(flagged_server):
    headers = {"x-user": "ada", "x-blob-bin": b"\xff", "other": "no"}
    own = {"x-user": "someone else", "kept": 1}
    (y,) = flagged_server.infer("parameters", [0], headers=headers, parameters=own)["Y"]
    assert json.loads(y) == {"x-user": "ada", "kept": 1}
    streamed = stream_results(flagged_server, "parameters", [np.float32([0])] * 2, headers=headers)
    assert [json.loads(y[0]) for y in streamed] == [{"x-user": "ada"}] * 2


def test_a_reserved_name_cannot_be_forwarded(flagged_server):
    with pytest.raises(InferenceServerException, match="'priority' is reserved"):
        flagged_server.infer("parameters", [0], headers={"priority": "1"})


def test_a_value_may_start_or_end_with_a_space(flagged_server):
    headers = {"x-user": " ada ", "other": " "}
    (y,) = flagged_server.infer("parameters", [0], headers=headers)["Y"]
    assert json.loads(y) == {"x-user": " ada "}
