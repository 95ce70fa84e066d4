"""The usual inference request runs no Python code in the server."""

import threading

import numpy as np
import pytest
from harness import write_expression
from wire import Http, post, post_infer

import pyruntime

REQUESTS = 200
INFER = "/v2/models/add_one/infer"


@pytest.fixture(scope="module")
def profiled(tmp_path_factory):
    """An embedded server's address, and the Python functions that its threads have called."""
    root = tmp_path_factory.mktemp("native_path")
    write_expression(root, "add_one", "x + 1")
    calls = []
    threading.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        server = pyruntime.Server(model_repository=root, http_port=0).start()
    finally:
        threading.setprofile(None)
    with server:
        yield server.addresses["http"], calls


@pytest.mark.parametrize(
    ("request_", "is_native"),
    [
        (post_infer("add_one", [1], "Host: localhost", "Accept-Encoding: gzip, deflate"), True),
        (post(INFER, np.float32([1]).tobytes(), "Inference-Header-Content-Length: 0"), True),
        (post("/v2/models/add_one/generate", b'{"X": [1]}'), False),
    ],
    ids=["json", "binary", "generate"],
)
def test_inference_calls_no_python_function(profiled, request_, is_native):
    address, calls = profiled
    with Http(address) as client:
        assert client.send(request_).reply().status == 200
        calls.clear()
        assert {client.send(request_).reply().status for _ in range(REQUESTS)} == {200}
        assert (len(calls) < REQUESTS) == is_native, set(calls)  # a timer may fire meanwhile
