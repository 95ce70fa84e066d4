import http.client
import json

import numpy as np
import pytest
from harness import X_TO_Y, serve, write_expression


def config(datatype, dims, rest=""):
    tensor = f"data_type: TYPE_{datatype} dims: [{dims}]"
    return f'input {{ name: "X" {tensor} }} output {{ name: "Y" {tensor} }} {rest}'


@pytest.fixture(scope="module")
def send(tmp_path_factory):
    root = tmp_path_factory.mktemp("raw")
    for name, text in {
        "pairs": config("INT16", "-1, 2", "max_batch_size: 4"),
        "fixed": config("FP32", "2"),
        "file": config("STRING", "1"),
        "files": config("STRING", "2"),
        "open": config("UINT8", "-1, -1"),
        "two": X_TO_Y + 'input { name: "Z" data_type: TYPE_FP32 dims: [1] }',
    }.items():
        write_expression(root, name, "x", text)

    def call(model, body):
        """The status, the JSON, and the bytes after it."""
        headers = {"Inference-Header-Content-Length": "0"}
        connection.request("POST", f"/v2/models/{model}/infer", body, headers)
        reply = connection.getresponse()
        body = reply.read()
        size = int(reply.headers.get("Inference-Header-Content-Length", len(body)))
        return reply.status, json.loads(body[:size]), body[size:]

    with serve(root) as server:
        connection = http.client.HTTPConnection(server.http)
        yield call
        connection.close()


@pytest.mark.parametrize(
    ("model", "x", "shape"),
    [
        ("pairs", np.arange(6, dtype=np.int16), [1, 3, 2]),
        ("pairs", np.arange(30_000, dtype=np.int16), [1, 15_000, 2]),
        ("pairs", np.int16([]), [1, 0, 2]),
        ("fixed", np.float32([1, 2]), [2]),
    ],
)
def test_the_shape_follows_from_the_size_of_the_body(send, model, x, shape):
    status, header, data = send(model, x.tobytes())
    assert (status, header["outputs"][0]["shape"], data) == (200, shape, x.tobytes())


def test_the_body_is_one_bytes_element(send):
    status, header, data = send("file", b"\xff\xd8\0{")
    assert (status, header["outputs"][0]["shape"], data) == (200, [1], b"\4\0\0\0\xff\xd8\0{")


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("pairs", "a multiple of 4"),
        ("fixed", "expected 8 bytes"),
        ("files", "one BYTES element"),
        ("open", "more than one variable dimension"),
        ("two", "it has 2"),
    ],
)
def test_a_body_that_implies_no_tensor_is_refused(send, model, words):
    status, header, _ = send(model, bytes(6))
    assert status == 400
    assert words in header["error"]
