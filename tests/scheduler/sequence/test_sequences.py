"""The sequence batcher, as clients and Python models meet it."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http
from harness import infer_inputs, serve, wait_until, write_model
from sequence_models import (
    PATIENT,
    X_TO_Y,
    batching,
    control,
    flags,
    seen,
    step,
    stream,
    write_digits,
    write_witness,
)
from tritonclient.utils import InferenceServerException

CONTROLS = (
    control("START", "START", "int32_false_true: [3, 7]"),
    control("END", "END", "fp32_false_true: [0, 0.5]"),
    control("READY", "READY", "bool_false_true: [false, true]"),
    control("ID", "CORRID", "data_type: TYPE_INT32"),
)

# Counts down from X, one number to a round. It keeps its first sender, and spoils its input.
COUNTDOWN = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    running = {}

    async def execute(self, requests):
        for request in requests:
            key, x = request.correlation_id(), request.inputs()[0].as_numpy()
            if key and request.flags() & pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
                self.running[key] = [request.get_response_sender(), 0]
            if key not in self.running:
                continue  # a filler
            sender, done = self.running[key]
            self.running[key][1] += 1
            y = x - done
            x[:] = 0
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)]), y.item() == 1)
            if y.item() != 1:
                request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
"""

# Answers with the number of rounds that it took, which is X.
ROUNDS = """
import collections
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    rounds = collections.Counter()

    def execute(self, requests):
        (request,) = requests
        self.rounds[key := request.correlation_id()] += 1
        if self.rounds[key] < request.inputs()[0].as_numpy().item():
            request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
            return [None]
        y = np.array([self.rounds.pop(key)], np.float32)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])]
"""

DECOUPLED = "max_batch_size: 2 model_transaction_policy { decoupled: true }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    two = "instance_group { count: 2 }"
    write_digits(models, "direct", PATIENT, extra=two)
    write_digits(models, "oldest", PATIENT, "oldest { max_candidate_sequences: 6 }", extra=two)
    write_digits(models, "hasty", "max_sequence_idle_microseconds: 1000")
    write_digits(models, "single", PATIENT, "oldest { max_candidate_sequences: 1 }")
    write_digits(models, "mortal", PATIENT)
    write_witness(models, "witness", *CONTROLS)
    named = control("ID", "CORRID", "data_type: TYPE_STRING")
    write_witness(models, "named", named, max_batch_size=0)
    iterative = batching("iterative_sequence: true")
    write_model(models, "countdown", X_TO_Y + DECOUPLED + iterative, COUNTDOWN)
    write_model(models, "rounds", X_TO_Y + iterative, ROUNDS)
    write_model(models, "plain", X_TO_Y, ROUNDS)
    with serve(models) as running:
        yield running


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


def over_http(server, model, sequence, x, **which):
    inputs = infer_inputs(tritonclient.http, {"X": np.array([[x]], np.float32)})
    with server.http_client() as client:
        return client.infer(model, inputs, **flags(sequence, **which)).as_numpy("Y").item()


@pytest.mark.parametrize("model", ["direct", "oldest"])
def test_more_sequences_than_slots_each_get_their_own_state_in_order(server, model):
    digits = np.random.default_rng(0).integers(1, 10, (40, 6))
    with stream(server) as client:
        for place in range(6):
            for sequence, row in enumerate(digits, 1):
                client.send(model, sequence, row[place], place == 0, place == 5)
        last = client.take(digits.size)[-40:]
    assert last == [int("".join(map(str, row))) for row in digits]
    statistics = server.statistics(model)
    assert statistics.execution_count < statistics.inference_count == digits.size


def test_a_stream_is_read_past_thousands_of_requests_that_wait_for_a_slot(server):
    with stream(server) as client:
        client.send("single", "first", 1, start=True)
        for sequence in range(1, 2001):
            client.send("single", sequence, 5, start=True, end=True)
        client.send("single", "first", 2, end=True)
        assert client.take(2002) == [1, *[5] * 2000, 12]


def test_a_sequence_may_move_between_http_unary_grpc_and_a_stream(server):
    assert over_http(server, "mortal", "talk", 1, start=True) == 1
    assert step(server, "mortal", "talk", 2) == 12
    with stream(server) as client:
        client.send("mortal", "talk", 3)
        assert client.take(1) == [123]
    assert over_http(server, "mortal", "talk", 4, end=True) == 1234


def test_a_number_and_its_digits_are_different_ids(server):
    step(server, "mortal", 42, 1, start=True)
    step(server, "mortal", "42", 2, start=True)
    assert [step(server, "mortal", one, 3, end=True) for one in (42, "42")] == [13, 23]


def test_a_second_start_restarts_and_a_failed_request_changes_nothing(server):
    step(server, "mortal", 1, 9, start=True)
    assert step(server, "mortal", 1, 1, start=True) == 1
    assert refusal(step, server, "mortal", 1, -2) == ("INTERNAL", "not a digit")
    assert step(server, "mortal", 1, 2, end=True) == 12


def test_controls_and_fillers_are_as_configured(server):
    seen(server, "witness", 5, start=True)
    filler, own = seen(server, "witness", 6, [[2]], start=True, end=True)
    assert filler == {
        "X": ["float32", [[0]]],
        "START": ["int32", [[3]]],
        "END": ["float32", [[0]]],
        "READY": ["bool", [[False]]],
        "ID": ["int32", [[0]]],
        "id": 0,
        "flags": 0,
    }
    assert own == {
        "X": ["float32", [[2]]],
        "START": ["int32", [[7]]],
        "END": ["float32", [[0.5]]],
        "READY": ["bool", [[True]]],
        "ID": ["int32", [[6]]],
        "id": 6,
        "flags": 3,
    }
    (last,) = seen(server, "witness", 5, end=True)
    assert (last["START"][1], last["END"][1]) == ([[3]], [[0.5]])


def test_a_string_id_reaches_its_control(server):
    (own,) = seen(server, "named", "né", [1], start=True, end=True)
    assert own["ID"] == ["object", ["né"]]


@pytest.mark.parametrize(
    ("model", "x", "options", "problem"),
    [
        ("mortal", [[1]], {}, "must specify a non-zero or non-empty correlation ID"),
        ("mortal", [[1]], flags(77), "sequence 77 to model 'mortal' must specify the START flag"),
        ("mortal", [[1], [2]], flags(77, True), "must specify batch-size 1"),
        ("witness", [[1]], flags("a", True), "'ID' is INT32, so the sequence_id must be an int"),
        ("witness", [[1]], flags(2**31, True), "must be at most 2147483647"),
        ("named", [1], flags(1, True), "must be a string"),
    ],
)
def test_a_bad_sequence_is_refused(server, model, x, options, problem):
    status, message = refusal(server.infer, model, x, **options)
    assert status == "INVALID_ARGUMENT"
    assert problem in message


def test_a_client_cannot_send_a_control_or_a_state(server):
    arrays = dict.fromkeys(["X", "IN"], np.ones((1, 1), np.float32))
    _, message = refusal(server.infer, "mortal", arrays, **flags(1, True))
    assert "unexpected inference input 'IN'" in message


def test_a_sequence_that_timed_out_is_told_so(server):
    for sequence in range(1, 6):  # the fifth has no slot until the first times out
        step(server, "hasty", sequence, 1, start=True)
    status, message = refusal(over_http, server, "hasty", 1, 2)
    assert status == "400"
    assert "timed out after max_sequence_idle_microseconds, 1000" in message


def test_a_request_times_out_in_the_backlog(server):
    step(server, "single", 1, 1, start=True)
    status, message = refusal(step, server, "single", 2, 1, start=True, timeout=1000)
    assert status == "UNAVAILABLE"
    assert "waited for a slot" in message
    assert step(server, "single", 1, 2, end=True) == 12


def test_a_cancel_ends_its_sequence_and_frees_the_slot(server):
    with stream(server) as client:
        client.send("single", 1, 1, start=True)
        client.send("single", 1, -3)
        # A stream is read in order, so once this has run, the server has both of those.
        ran = server.statistics("mortal").inference_count
        client.send("mortal", "behind", 1, start=True, end=True)
        wait_until(lambda: server.statistics("mortal").inference_count > ran)
        assert client.take(1) == [1]
    assert step(server, "single", 2, 5, start=True, end=True) == 5
    assert "one of its requests was cancelled" in refusal(step, server, "single", 1, 1)[1]


def test_the_sequences_of_a_dead_worker_are_told_so_and_new_ones_run(server):
    step(server, "mortal", 1, 1, start=True)
    status, message = refusal(step, server, "mortal", 2, -1, start=True)
    assert status == "INTERNAL"
    assert "its worker died" in message
    assert step(server, "mortal", 3, 4, start=True, end=True) == 4
    status, message = refusal(step, server, "mortal", 1, 2)
    assert status == "INVALID_ARGUMENT"
    assert "its worker died" in message


def test_a_rescheduled_request_streams_until_it_is_done_while_others_join(server):
    with stream(server) as client:
        client.send("countdown", 0, 100)
        assert client.take(100) == list(range(100, 0, -1))
        for count in (3, 4, 5):
            client.send("countdown", 0, count)
        assert sorted(client.take(12)) == [1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5]


def test_a_cancel_stops_a_request_that_would_be_rescheduled_for_ever(server):
    with stream(server) as client:
        client.send("countdown", 0, -1)
        client.take(3)
    wait_until(lambda: server.statistics("countdown").inference_stats.fail.count == 1)


def test_a_rescheduled_request_may_have_one_answer(server):
    assert server.infer("rounds", [4])["Y"] == [4]
    assert server.infer("rounds", [2], **flags("mine", start=True))["Y"] == [2]


def test_rescheduling_needs_an_iterative_sequence(server):
    assert "iterative_sequence: true" in refusal(server.infer, "plain", [2])[1]


def test_shutdown_answers_the_backlog_and_waits_for_no_open_sequence(tmp_path):
    write_digits(tmp_path, "m", PATIENT, "oldest { max_candidate_sequences: 1 }")
    with ThreadPoolExecutor() as clients, serve(tmp_path) as server:
        step(server, "m", 1, 1, start=True)
        waiting = clients.submit(step, server, "m", 2, 7, start=True)
        wait_until(lambda: server.metric("nv_inference_pending_request_count") == 1)
    assert waiting.result() == 7
