"""Response senders, cancellation, and decoupled models inside ensembles."""

import contextlib
import queue

import numpy as np
import pytest
import tritonclient.grpc
from gates import Gate
from harness import (
    X_TO_Y,
    infer_inputs,
    refusal,
    serve,
    wait_until,
    write_chain,
    write_ensemble,
    write_expression,
    write_model,
)
from tritonclient.utils import InferenceServerException

DECOUPLED = X_TO_Y + "model_transaction_policy { decoupled: true }\n"
PRELUDE = """
import asyncio, os, pathlib, threading, time
import numpy as np
import triton_python_backend_utils as pb_utils

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
FOLDER = pathlib.Path(pb_utils.get_model_dir())

def reply(*values):
    return pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32(values))])

def count(request):
    sender = request.get_response_sender()
    for i in range(int(request.inputs()[0].as_numpy()[0])):
        sender.send(reply(i))
        (FOLDER / "sent").write_text(str(i + 1))
    sender.send(flags=FINAL)

class TritonPythonModel:
"""
DECOUPLED_MODELS = {
    "inline": "def execute(self, requests): count(requests[0])",
    "threaded": """def execute(self, requests):
        threading.Thread(target=count, args=requests).start()""",
    "rendezvous": """async def execute(self, requests):
        self.arrived = getattr(self, "arrived", 0) + 1
        while self.arrived < 3:
            await asyncio.sleep(0.001)
        requests[0].get_response_sender().send(reply(self.arrived), FINAL)""",
    "one_buffer": """def execute(self, requests):
        sender, y = requests[0].get_response_sender(), np.empty(100_000, np.float32)
        for i in range(5):
            y[:] = i
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)]), FINAL * (i == 4))""",
    "forgetful": "def execute(self, requests): requests[0].get_response_sender().send(reply(1))",
    "stumbles": """def execute(self, requests):
        sender = requests[0].get_response_sender()
        sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("oops")))
        sender.send(reply(1), FINAL)""",
    "raises": """def execute(self, requests):
        requests[0].get_response_sender().send(reply(1))
        1 / 0""",
    "raises_async": "async def execute(self, requests): 1 / 0",
    "silenced_async": """async def execute(self, requests):
        import logging
        logging.disable()
        raise OSError("unheard")""",
    "exits_async": "async def execute(self, requests): raise SystemExit",
    "cancelled_async": "async def execute(self, requests): raise asyncio.CancelledError",
    "returns": "def execute(self, requests): return [reply(1)]",
    "dies": """def execute(self, requests):
        requests[0].get_response_sender().send(reply(1))
        os._exit(9)""",
}
PLAIN_MODELS = {
    "recurses": """def execute(self, requests):
        answer = pb_utils.InferenceRequest(
            model_name="recursive", inputs=requests[0].inputs(), requested_output_names=["Y"]
        ).exec()
        return [pb_utils.InferenceResponse(error=answer.error())]""",
    "plain_sender": """def execute(self, requests):
        sender = requests[0].get_response_sender()
        def answer():
            sender.send(reply(5))
            sender.send(flags=FINAL)
        threading.Thread(target=answer).start()""",
    "sends_twice": """def execute(self, requests):
        for i in range(2):
            requests[0].get_response_sender().send(reply(i))""",
    "watchful": """def execute(self, requests):
        (FOLDER / "started").touch()
        while not requests[0].is_cancelled():
            time.sleep(0.001)
        (FOLDER / "cancelled").touch()
        return [reply(0)]""",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for config, models in ((DECOUPLED, DECOUPLED_MODELS), (X_TO_Y, PLAIN_MODELS)):
        for name, method in models.items():
            write_model(root, name, config, f"{PRELUDE}    {method}")
    write_expression(root, "add", "x + 1", X_TO_Y + "instance_group { count: 2 }")
    Gate(root, "gated").write()
    write_chain(root, "around", ["add", "threaded", "add"])
    write_chain(root, "stream_of_streams", ["around", "inline"])
    write_chain(root, "around_stumbles", ["stumbles", "add"])
    write_chain(root, "around_watchful", ["add", "watchful"])
    write_limited(root, "limited", ["inline", "gated"], 2)
    write_chain(root, "wrapped", ["inline"])
    write_limited(root, "twice", ["inline", "add", "wrapped"], 2)
    write_limited(root, "recursive", ["recurses"], 1)
    return root


def write_limited(root, name, models, most):
    config = write_chain(root, name, models) / "config.pbtxt"
    scheduling = "ensemble_scheduling {"
    limit = f"{scheduling} max_inflight_requests: {most}"
    config.write_text(config.read_text().replace(scheduling, limit))


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository) as running:
        yield running


@contextlib.contextmanager
def stream(server, model, *xs):
    """Sends the requests, and gives a function that reads up to the next final response."""
    events = queue.Queue()

    def read():
        while True:
            result, error = events.get(timeout=30)
            if error is not None:
                yield error.message()
                continue
            if (y := result.as_numpy("Y")) is not None:
                assert y.min() == y.max()
                yield y[0]
            if result.get_response().parameters["triton_final_response"].bool_param:
                return

    with server.grpc_client() as client:
        client.start_stream(lambda result, error: events.put((result, error)))
        for x in xs:
            inputs = infer_inputs(tritonclient.grpc, {"X": np.float32([x])})
            client.async_stream_infer(model, inputs, enable_empty_final_response=True)
        try:
            yield read
        finally:
            client.stop_stream(cancel_requests=True)


@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        ("inline", 0, []),
        ("inline", 200, range(200)),
        ("threaded", 200, range(200)),
        ("one_buffer", 0, range(5)),
        ("forgetful", 0, [1]),
        ("stumbles", 0, ["oops", 1]),
        ("around", 199, range(1, 201)),
        ("around", -1, []),
        ("stream_of_streams", 2, [0, 0, 1, 0, 1, 2]),
    ],
)
def test_every_response_arrives_in_order_and_then_the_end(server, model, x, expected):
    with stream(server, model, x) as read:
        assert list(read()) == list(expected)


def test_async_executions_overlap(server):
    with stream(server, "rendezvous", 0, 0, 0) as read:
        assert [list(read()) for _ in range(3)] == [[3]] * 3


@pytest.mark.parametrize(
    ("model", "before", "error"),
    [
        ("raises", [1], "ZeroDivisionError"),
        ("raises_async", [], "ZeroDivisionError"),
        ("exits_async", [], "exited with status 1"),
        ("cancelled_async", [], "CancelledError"),
        ("returns", [], "must return None"),
        ("dies", [1], "exited with status 9"),
        ("around_stumbles", [], "step 'stumbles': oops"),
    ],
)
def test_failure_follows_what_was_sent_and_ends_the_request(server, model, before, error):
    with stream(server, model, 0) as read:
        responses = read()
        assert [next(responses) for _ in before] == before
        assert error in next(responses)
    assert server.statistics(model).inference_stats.fail.count == 1


def test_a_traceback_is_logged_though_the_model_has_switched_logging_off(server):
    with stream(server, "silenced_async", 0) as read:
        assert "OSError: unheard" in next(read())
    wait_until(lambda: "OSError: unheard" in server.log())


def test_model_that_is_not_decoupled_may_use_its_sender_once(server):
    assert server.infer("plain_sender", [0])["Y"].item() == 5
    assert server.infer("sends_twice", [0])["Y"].item() == 0
    wait_until(lambda: "sends exactly one response" in server.log())


def test_ensemble_is_decoupled_if_a_step_is(server):
    with server.grpc_client() as client:
        assert client.get_model_config(
            "stream_of_streams"
        ).config.model_transaction_policy.decoupled
    with pytest.raises(InferenceServerException, match="UNIMPLEMENTED"):
        server.infer("around", [1])


def test_limit_on_a_steps_requests_holds_the_sender_back(server, repository):
    sent = repository / "inline/1/sent"
    sent.write_text("0")
    with contextlib.ExitStack() as later:
        with Gate(repository, "gated") as gate:
            read = later.enter_context(stream(server, "limited", 500))
            wait_until(lambda: sent.read_text() == "32" and gate.executions())
            assert gate.waiting(server) == 1
            assert sent.read_text() == "32"
        assert list(read()) == list(range(500))


def test_limit_does_not_block_a_sender_that_a_later_step_needs(server):
    with stream(server, "twice", 50) as read:
        assert list(read()) == [i for count in range(1, 51) for i in range(count)]


def test_limit_does_not_hang_a_step_that_calls_its_own_ensemble(server):
    with pytest.raises(InferenceServerException, match="would never end"):
        server.infer("recursive", [1], client_timeout=30)


def test_cancel_reaches_a_running_step_through_its_ensemble(server, repository):
    with stream(server, "around_watchful", 0):
        wait_until((repository / "watchful/1/started").exists)
    wait_until((repository / "watchful/1/cancelled").exists)


def test_step_that_joins_a_stream_with_the_request_is_refused(tmp_path):
    write_model(tmp_path, "inline", DECOUPLED, f"{PRELUDE}    {DECOUPLED_MODELS['inline']}")
    write_expression(
        tmp_path, "pair", "x", X_TO_Y + 'input { name: "Z" data_type: TYPE_FP32 dims: -1 }'
    )
    steps = [("inline", {"X": "X"}, {"Y": "t"}), ("pair", {"X": "t", "Z": "X"}, {"Y": "Y"})]
    write_ensemble(tmp_path, "mixed", steps)
    assert "step 2 (model 'pair') joins different streams" in refusal(tmp_path)
