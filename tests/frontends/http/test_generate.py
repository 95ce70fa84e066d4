"""The generate extension: its conversions, and its streams of events."""

import contextlib
import gzip
import http.client
import json
import signal

import pytest
from harness import launch, serve, wait_until, write_ensemble, write_model
from wire import Http, fetch, is_refused, post

DESCRIBER_CONFIG = """
max_batch_size: 4
input { name: "text_input" data_type: TYPE_STRING dims: [1] }
input { name: "counts" data_type: TYPE_INT32 dims: [-1] optional: true }
input { name: "pairs" data_type: TYPE_FP32 dims: [-1, 2] optional: true }
input { name: "stream" data_type: TYPE_BOOL dims: [1] optional: true }
input { name: "half" data_type: TYPE_FP16 dims: [1] optional: true }
output { name: "seen" data_type: TYPE_STRING dims: [1] }
output { name: "same_counts" data_type: TYPE_INT32 dims: [-1] }
"""

DESCRIBER = """
import json
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.describe(request) for request in requests]

    def describe(self, request):
        inputs = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        if inputs["text_input"][0, 0] == b"!":
            return pb_utils.InferenceResponse(error=pb_utils.TritonError("no"))
        seen = {name: array.tolist() for name, array in inputs.items()}
        seen["parameters"] = json.loads(request.parameters())
        text = np.array([[json.dumps(seen, default=bytes.decode)]], object)
        outputs = [pb_utils.Tensor("seen", text)]
        if "counts" in inputs:
            outputs.append(pb_utils.Tensor("same_counts", inputs["counts"]))
        return pb_utils.InferenceResponse(outputs, parameters={"tokens": 3, "model_name": "x"})
"""

TEXT_TO_TEXT = """
input { name: "text_input" data_type: TYPE_STRING dims: [1] }
output { name: "text_output" data_type: TYPE_STRING dims: [1] }
"""
DECOUPLED = TEXT_TO_TEXT + "model_transaction_policy { decoupled: true }"

# Sends a response for each word, `times` over, padded to `width`. "!" is an error, "?" is no UTF-8,
# and "..." waits for the file `go`. It counts in the file `sent`, and says how it `ended`.
SPEAKER = """
import json, pathlib, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.folder = pathlib.Path(args["model_repository"])

    def execute(self, requests):
        for request in requests:
            sender = request.get_response_sender()
            self.speak(request, sender, **json.loads(request.parameters()))
            (self.folder / "ended").write_text("cancelled" if sender.is_cancelled() else "whole")
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def speak(self, request, sender, times=1, width=0):
        words = pb_utils.get_input_tensor_by_name(request, "text_input").as_numpy()[0].split()
        with open(self.folder / "sent", "wb", buffering=0) as sent:
            for word in words * times:
                if sender.is_cancelled():
                    return
                if word == b"...":
                    while not ((self.folder / "go").exists() or sender.is_cancelled()):
                        time.sleep(0.002)
                elif word == b"!":
                    sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("no")))
                else:
                    text = np.array([word.replace(b"?", b"\\xff").ljust(width)], object)
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("text_output", text)]))
                sent.write(b".")
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("generate")
    write_model(root, "describer", DESCRIBER_CONFIG, DESCRIBER)
    write_model(root, "speaker", DECOUPLED, SPEAKER)
    step = ("speaker", {"text_input": "text_input"}, {"text_output": "text_output"})
    write_ensemble(root, "relay", [step], TEXT_TO_TEXT)
    return root


@pytest.fixture(scope="module")
def server(models):
    with serve(models) as running:
        yield running
        assert "Traceback" not in running.log()


@pytest.fixture
def speaker(models):
    """The model's folder, with no record of earlier requests."""
    for name in ("go", "sent", "ended"):
        (models / "speaker" / name).unlink(missing_ok=True)
    return models / "speaker"


def generate(server, model, body, route="generate"):
    return fetch(server.http, f"/v2/models/{model}/{route}", json.dumps(body).encode())


def seen(server, body):
    reply = generate(server, "describer", body)
    assert reply.status == 200, reply.body
    return json.loads(reply.json()["seen"])


@contextlib.contextmanager
def stream(server, model, text, **parameters):
    with contextlib.closing(http.client.HTTPConnection(server.http, timeout=30)) as connection:
        body = json.dumps({"text_input": text, "parameters": parameters})
        connection.request("POST", f"/v2/models/{model}/generate_stream", body)
        with connection.getresponse() as reply:
            yield reply


def events(reply):
    while line := reply.readline():
        assert line.startswith(b"data: ")
        assert reply.readline() == b"\n"
        yield json.loads(line.removeprefix(b"data: "))


def words(reply):
    return [event.get("text_output", "!").strip() for event in events(reply)]


def ending(speaker):
    return wait_until(lambda: (speaker / "ended").exists() and (speaker / "ended").read_text())


def test_a_key_is_an_input_if_the_model_has_one_and_otherwise_a_parameter(server):
    parameters = {"stream": True, "temperature": 0.5, "stop": "é\n", "priority": -1, "seed": None}
    assert seen(server, {"text_input": "ünï", "top_k": 3, "parameters": parameters}) == {
        "text_input": [["ünï"]],
        "stream": [[True]],
        "parameters": {"top_k": 3, "temperature": 0.5, "stop": "é\n", "priority": -1},
    }


@pytest.mark.parametrize(
    ("name", "value", "tensor"),
    [
        ("text_input", ["a", "b"], [["a"], ["b"]]),
        ("counts", 7, [[7]]),
        ("counts", [1, 2, 3], [[1, 2, 3]]),
        ("counts", [], [[]]),
        ("pairs", [1, 2, 3, 4.5], [[[1, 2], [3, 4.5]]]),
    ],
)
def test_elements_fill_the_innermost_variable_dimension(server, name, value, tensor):
    assert seen(server, {"text_input": "a", name: value})[name] == tensor


@pytest.mark.parametrize("counts", [5, [1, 2], [], list(range(50_000))], ids=lambda x: str(x)[:9])
def test_the_reply_is_flat_and_a_single_element_has_no_brackets(server, counts):
    body = {"id": "42", "text_input": "a", "counts": counts}
    reply = generate(server, "describer/versions/1", body)
    assert reply.headers["Content-Type"] == "application/json"
    answer = reply.json()
    assert json.loads(answer.pop("seen"))["parameters"] == {"id": "42"}
    fixed = {"id": "42", "model_name": "describer", "model_version": "1", "tokens": 3}
    assert answer == fixed | {"same_counts": counts}


def test_a_body_may_be_compressed_and_start_with_a_byte_order_mark(server):
    body = gzip.compress('{"text_input": "a",\r\n"counts": 2}\r\n'.encode("utf-8-sig"))
    with Http(server.http) as client:
        client.send(post("/v2/models/describer/generate", body, "Content-Encoding: gzip"))
        assert client.reply().json()["same_counts"] == 2


@pytest.mark.parametrize("route", ["generate", "generate_stream"])
@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"text_input": None}, "missing required input 'text_input'"),
        ({"text_input": 1}, "a string for BYTES"),
        ({"text_input": ["a"] * 5}, "batch-size must be <= 4"),
        ({"counts": 2**31}, "input 'counts'"),
        ({"counts": [0] * 100_000 + ["x"]}, "element 100000"),
        ({"pairs": [1, 2, 3]}, "3 elements do not fill [-1,-1,2]"),
        ({"pairs": [[1, 2], [3, 4]]}, "a flat array"),
        ({"half": 1e5}, "FP16"),
        ({"counts": 1, "parameters": {"counts": 2}}, "'counts' already exists"),
        ({"stop": ["a"]}, "parameter 'stop' has invalid type"),
        ({"parameters": 3}, "an object for 'parameters'"),
        ({"id": 3}, "a string for 'id'"),
        ({str(i): i for i in range(300)}, "at most 256 parameters"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_request_that_never_runs_gets_a_plain_error(server, route, fields, complaint):
    reply = generate(server, "describer", {"text_input": "a"} | fields, route)
    assert (reply.status, reply.headers["Content-Type"]) == (400, "application/json")
    assert complaint in reply.json()["error"]


def test_a_refusal_is_plain_also_behind_another_request(server):
    path = "/v2/models/describer/generate_stream"
    with Http(server.http) as client:
        client.send(post(path, b'{"text_input": "a"}') + post(path, b"{}"))
        assert client.reply().body.startswith(b"data: ")
        assert "missing required input" in client.reply().json()["error"]


def test_an_unknown_model_is_not_found(server):
    assert generate(server, "absent", {}, "generate_stream").status == 404


def test_a_model_that_is_not_decoupled_streams_one_event(server):
    with stream(server, "describer", "a") as reply:
        assert reply.headers["Content-Type"] == "text/event-stream; charset=utf-8"
        assert [event["model_name"] for event in events(reply)] == ["describer"]


def test_a_models_error_sets_the_status(server):
    reply = generate(server, "describer", {"text_input": "!"})
    assert (reply.status, reply.json()) == (500, {"error": "no"})
    with stream(server, "describer", "!") as reply:
        assert (reply.status, list(events(reply))) == (500, [{"error": "no"}])


@pytest.mark.parametrize(
    ("text", "status"), [("", 200), ("a b c", 200), ("a ! b", 200), ("! a", 500), ("!", 500)]
)
def test_every_response_is_an_event_and_the_first_sets_the_status(server, text, status):
    with stream(server, "speaker", text) as reply:
        assert (reply.status, words(reply)) == (status, text.split())


def test_an_output_that_json_cannot_hold_is_an_error_event(server):
    with stream(server, "speaker", "a ? b") as reply:
        assert words(reply) == ["a", "!", "b"]


@pytest.mark.parametrize("model", ["speaker", "relay"])
def test_an_event_arrives_while_the_model_is_still_at_work(server, speaker, model):
    with stream(server, model, "a ... b") as reply:
        first = {"model_name": model, "model_version": "1", "text_output": "a"}
        assert next(events(reply)) == first
        (speaker / "go").touch()
        assert words(reply) == ["b"]


def test_large_and_small_events_keep_their_order(server):
    text = ["a", "b" * 100_000, "c", "d", "e" * 100_000, "f" * 100_000]
    with stream(server, "speaker", " ".join(text), times=20) as reply:
        assert words(reply) == text * 20


@pytest.mark.parametrize(
    ("text", "status", "answer"),
    [("a", 200, '"a"'), ("", 400, "exactly 1"), ("a b", 400, "exactly 1"), ("a !", 500, '"no"')],
)
def test_generate_needs_exactly_one_response(server, text, status, answer):
    reply = generate(server, "speaker", {"text_input": text})
    assert reply.status == status
    assert answer in reply.body.decode()


@pytest.mark.parametrize("model", ["speaker", "relay"])
def test_infer_refuses_a_decoupled_model(server, model):
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]}
    reply = generate(server, model, {"inputs": [tensor]}, "infer")
    assert reply.status == 501
    assert "generate_stream" in reply.json()["error"]


@pytest.mark.parametrize(("model", "width"), [("speaker", 20_000), ("relay", 100_000)])
def test_a_slow_reader_holds_the_sender_back_and_loses_nothing(server, speaker, model, width):
    times = 60_000_000 // width // 2
    with stream(server, model, "a b", times=times, width=width) as reply:
        counts = []

        def has_stalled():
            counts.append((speaker / "sent").stat().st_size)
            return counts[-30:] == [counts[-1]] * 30

        wait_until(has_stalled)
        assert counts[-1] < 2 * times
        assert words(reply) == ["a", "b"] * times


@pytest.mark.parametrize("model", ["speaker", "relay"])
@pytest.mark.parametrize(("text", "width"), [("a ...", 0), ("a", 1000), ("a", 1_000_000)])
def test_a_reader_that_leaves_cancels_the_request(server, speaker, model, text, width):
    with stream(server, model, text, times=1_000_000, width=width) as reply:
        next(events(reply))
    assert ending(speaker) == "cancelled"


def test_the_connection_serves_on_after_a_stream(server):
    request = post("/v2/models/speaker/generate_stream", b'{"text_input": "a b"}')
    with Http(server.http) as client:
        client.send(request * 2 + b"GET /v2/health/live HTTP/1.1\r\n\r\n")
        assert [client.reply().body.count(b"data: ") for _ in range(3)] == [2, 2, 0]


def test_a_stream_to_http_1_0_has_no_chunks_and_ends_with_the_connection(server, speaker):
    body = b'{"text_input": "a ... b"}'
    request = post("/v2/models/speaker/generate_stream", body, "Connection: keep-alive")
    with Http(server.http) as client:
        reply = client.send(request.replace(b"HTTP/1.1", b"HTTP/1.0")).reply(has_body=False)
        (speaker / "go").touch()
        assert (reply.headers["Connection"], reply.headers["Transfer-Encoding"]) == ("close", None)
        assert words(client.input) == ["a", "b"]


def test_shutdown_lets_a_stream_finish(models, speaker):
    with launch(models) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        with stream(server, "speaker", "a ... b") as reply:
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_refused(server.http))
            (speaker / "go").touch()
            assert words(reply) == ["a", "b"]
        assert server.process.wait(30) == 0
