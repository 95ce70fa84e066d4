"""A remote step's tensors go as binary data to a service that takes that, and else as JSON."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from harness import serve, wait_until, write_expression
from inference_graphs import chain, graph, write_graphs
from tritonclient.utils import InferenceServerException

BINARY = json.dumps({"extensions": ["classification", "binary_tensor_data"]}).encode()
PLAIN = json.dumps({"extensions": ["model_repository"]}).encode()
JSON_SIZE = "Inference-Header-Content-Length"
NEVER = None

# Each service's answer to GET /NAME/v2.
METADATA = {
    "binary": (200, BINARY),
    "replaced": (200, BINARY),
    "refusing": (200, BINARY),
    "garbled": (200, BINARY),
    "plain": (200, PLAIN),
    "absent": (404, b"{}"),
    "guarded": (403, b""),
    "page": (200, b"<html>\xff"),
    "silent": NEVER,
}


class Doubler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        _, name, rest = self.path.split("/", 2)
        assert rest == "v2?key=1"
        if self.server.metadata[name] is NEVER:
            self.rfile.read(1)
        else:
            self.answer(*self.server.metadata[name])

    def do_POST(self):
        name = self.path.split("/")[1]
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_binary = JSON_SIZE in self.headers
        if is_binary and self.server.metadata[name] != (200, BINARY):
            return self.answer(422, b"that is not JSON")
        self.server.runs.append((name, "binary" if is_binary else "json"))
        if name == "refusing":
            return self.answer(400, b"the model says no")
        size = int(self.headers.get(JSON_SIZE, len(body)))
        request = json.loads(body[:size])
        [tensor] = request["inputs"]
        if not is_binary:
            tensor["data"] = [2 * x for x in tensor["data"]]
            return self.answer(200, json.dumps({"outputs": [tensor]}).encode())
        assert request["parameters"]["binary_data_output"]
        head = json.dumps({"outputs": [tensor]}).encode()
        data = (2 * np.frombuffer(body[size:], np.float32)).tobytes()
        return self.answer(200, head + data, "-1" if name == "garbled" else len(head))

    def answer(self, status, body, json_size=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if json_size is not None:
            self.send_header(JSON_SIZE, str(json_size))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def services():
    with ThreadingHTTPServer(("127.0.0.1", 0), Doubler) as services:
        services.metadata, services.runs = dict(METADATA), []
        threading.Thread(target=services.serve_forever, args=(0.05,), daemon=True).start()
        yield services
        services.shutdown()


@pytest.fixture(scope="module")
def front(tmp_path_factory, services):
    folder = tmp_path_factory.mktemp("binary")
    write_expression(folder / "models", "inc", "x + 1")
    url = f"http://127.0.0.1:{services.server_port}/{{}}/v2/models/m/infer?key=1"
    graphs = [graph(name, chain("inc", url.format(name), "inc")) for name in METADATA]
    with serve(folder / "models", f"--graph={write_graphs(folder / 'g.yaml', *graphs)}") as front:
        yield front


def call_until_binary(front, services, name):
    """On a slow machine, the first calls may not wait for the service's metadata."""

    def is_binary():
        with contextlib.suppress(InferenceServerException):
            front.infer(name, [1])
        return services.runs[-1] == (name, "binary")

    wait_until(is_binary)
    services.runs.clear()


@pytest.mark.parametrize("size", [0, 3, 400_000])
def test_a_service_that_takes_binary_tensors_gets_and_gives_them(front, services, size):
    call_until_binary(front, services, "binary")
    x = np.arange(size, dtype=np.float32)
    np.testing.assert_array_equal(front.infer("binary", x)["Y"], 2 * x + 3)
    assert services.runs == [("binary", "binary")]


@pytest.mark.parametrize("name", ["plain", "absent", "guarded", "page", "silent"])
def test_any_other_service_gets_each_request_once_as_json(front, services, name):
    services.runs.clear()
    for x in (1, 2):
        assert front.infer(name, [x])["Y"].tolist() == [2 * x + 3]
    assert services.runs == [(name, "json")] * 2


def test_no_request_is_lost_when_a_service_stops_taking_binary_tensors(front, services):
    call_until_binary(front, services, "replaced")
    services.metadata["replaced"] = (200, PLAIN)
    for x in (1, 2):
        assert front.infer("replaced", [x])["Y"].tolist() == [2 * x + 3]
    assert services.runs == [("replaced", "json")] * 2


def test_a_request_that_the_model_refused_is_not_sent_again(front, services):
    call_until_binary(front, services, "refusing")
    with pytest.raises(InferenceServerException, match="the model says no"):
        front.infer("refusing", [1])
    assert services.runs == [("refusing", "binary")]


def test_a_reply_with_a_wrong_json_size_is_an_error(front, services):
    call_until_binary(front, services, "garbled")
    with pytest.raises(InferenceServerException, match=f"{JSON_SIZE} is b'-1'"):
        front.infer("garbled", [1])
