"""A sequence meets no state but its own, and others do not keep it from its slot."""

import numpy as np
import pytest
import tritonclient.grpc
from harness import infer_inputs, serve, wait_until, write_chain, write_expression, write_model
from sequence_models import (
    BATCHED,
    DECOUPLED,
    PATIENT,
    batching,
    flags,
    step,
    stream,
    write_digits,
    write_narrow,
)
from tritonclient.utils import InferenceServerException

SIZE = 1 << 17

# Answers with the input of the request before.
DELAY = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        x, state = (pb_utils.get_input_tensor_by_name(requests[0], name) for name in ("X", "IN"))
        y = pb_utils.Tensor("Y", state.as_numpy()[:1].copy())
        return [pb_utils.InferenceResponse([y, x])]
"""

# Sends `delay` one buffer again and again.
REFILLER = f"""
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        buffer, seen = np.empty({SIZE}, np.float32), []
        for index, flags in enumerate((1, 0, 2)):
            buffer[:] = index + 1
            inputs = [pb_utils.Tensor("X", buffer)]
            call = pb_utils.InferenceRequest(
                model_name="delay",
                inputs=inputs,
                requested_output_names=["Y"],
                correlation_id=1,
                flags=flags,
            )
            seen.append(call.exec().output_tensors()[0].as_numpy().item())
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32(seen))])]
"""

# Answers with a request's flags. At -2 it sends an error, and only then says that it is the last.
FLAGS = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        if requests[0].inputs()[0].as_numpy().item() == -2:
            sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("not a digit")))
        else:
            y = pb_utils.Tensor("Y", np.float32([[requests[0].flags()]]))
            sender.send(pb_utils.InferenceResponse([y]))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

# Answers nothing until END, and then the newest request first, each with X and -X.
BACKWARDS = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    waiting = []

    def execute(self, requests):
        (request,) = requests
        self.waiting.append((request.get_response_sender(), request.inputs()[0].as_numpy().copy()))
        while self.waiting and request.flags() & 2:
            sender, x = self.waiting.pop()
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)]))
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", -x)]), 1)
"""

# Passes X on. At -2 it fails, and at -3 it waits until the request is cancelled.
PICKY = """
import time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        assert x.item() != -2, "not a digit"
        while x.item() == -3 and not requests[0].is_cancelled():
            time.sleep(0.002)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])]
"""


def vector(kind, name, size):
    return f'{kind} {{ name: "{name}" data_type: TYPE_FP32 dims: [{size}] }}\n'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    state = f'state {{ input_name: "IN" output_name: "X" data_type: TYPE_FP32 dims: [{SIZE}] }}'
    tensors = vector("input", "X", SIZE) + vector("output", "Y", 1)
    write_model(models, "delay", tensors + batching(PATIENT, state), DELAY)
    write_model(models, "refiller", vector("input", "X", 1) + vector("output", "Y", 3), REFILLER)
    write_model(models, "flags", BATCHED + DECOUPLED + batching(PATIENT), FLAGS)
    ordered = batching(PATIENT, "oldest { preserve_ordering: true }")
    write_model(models, "backwards", BATCHED + DECOUPLED + ordered, BACKWARDS)

    for version in (1, 2):
        write_digits(models, "twins", PATIENT, extra="version_policy { all {} }", version=version)

    write_model(models, "picky", BATCHED, PICKY)
    write_digits(models, "single", PATIENT, "oldest { max_candidate_sequences: 1 }")
    write_chain(models, "checked", ["picky", "single"], BATCHED)
    write_chain(models, "nested", ["picky", "checked"], BATCHED)
    write_narrow(models, ["single"])
    write_expression(models, "stateless", "x", BATCHED)
    for name, size in (("wide", SIZE), ("variable", -1)):
        tensors = vector("input", "X", 1) + vector("output", "Y", size) + "max_batch_size: 4\n"
        y = f"x.repeat({SIZE} if x.item() == 2 else 1, 1)"
        write_expression(models, name, y, tensors + batching(PATIENT, "oldest {}"))
    with serve(models) as running:
        yield running


def test_a_state_made_of_a_callers_input_does_not_change_with_the_callers_buffer(server):
    assert server.infer("refiller", [0])["Y"].tolist() == [0, 1, 2]


def test_a_start_that_streamed_an_error_is_followed_by_another(server):
    with stream(server) as client:
        client.send_all("flags", 1, [-2, 1, 1])
        error, *seen = client.take(3)
    assert "not a digit" in error
    assert seen == [1, 2]


def test_preserve_ordering_holds_a_stream_back_for_its_sequences_earlier_ones(server):
    with stream(server) as client:
        client.send_all("backwards", 1, [1, 2, 3])
        assert client.take(6) == [1, -1, 2, -2, 3, -3]


def test_a_sequence_does_not_fall_back_on_another_versions(server):
    step(server, "twins", 1, 7, start=True, model_version="1")
    step(server, "twins", 1, 8, start=True, end=True)
    with pytest.raises(InferenceServerException, match="must specify the START"):
        step(server, "twins", 1, 9)
    assert step(server, "twins", 1, 6, end=True, model_version="1") == 76


@pytest.mark.parametrize("model", ["checked", "nested"])
def test_a_start_that_fails_before_the_stateful_step_does_not_leave_the_old_state(server, model):
    with stream(server) as client:
        client.send(model, 1, 7, start=True)
        client.send_all(model, 1, [-2, 8, 9])
        client.send_all(model, 1, [1, 2])
        first, failed, *orphans, one, two = client.take(6)
    assert (first, one, two) == (7, 1, 12)
    assert "not a digit" in failed
    assert all("on its way to this model" in str(error) for error in orphans), orphans


@pytest.mark.parametrize("model", ["single", "checked", "nested"])
@pytest.mark.parametrize("x", [np.float32([[1, 2]]), np.int32([[1]]), np.float32([[1], [2]])])
def test_a_start_that_is_refused_does_not_leave_the_old_state(server, model, x):
    step(server, model, 1, 7, start=True)
    with server.grpc_client() as client, pytest.raises(InferenceServerException):
        client.infer(model, infer_inputs(tritonclient.grpc, {"X": x}), **flags(1, start=True))
    with pytest.raises(InferenceServerException, match="one of its requests was refused"):
        step(server, model, 1, 8)


def test_an_end_that_fails_before_the_stateful_step_frees_the_slot(server):
    with stream(server) as client:
        client.send_all("nested", 1, [7, -2])
        client.send_all("nested", 2, [1, 2])
        assert client.take(4)[2:] == [1, 12]


def test_a_cancel_before_the_stateful_step_leaves_no_gap(server):
    step(server, "checked", 1, 7, start=True)
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        step(server, "checked", 1, -3, client_timeout=1)
    with pytest.raises(InferenceServerException, match="on its way to this model"):
        step(server, "checked", 1, 8, end=True)


def test_requests_that_wait_for_a_slot_leave_room_for_the_end_that_frees_it(server):
    with stream(server) as client:
        for sequence in range(1, 6):
            client.send("narrow", sequence, sequence, start=True)
        for sequence in range(1, 6):
            client.send("narrow", sequence, 0, end=True)
        assert client.take(10) == [1, 2, 3, 4, 5, 10, 20, 30, 40, 50]


@pytest.mark.parametrize(("model", "first"), [("stateless", 1), ("wide", 1), ("variable", 2)])
def test_responses_do_not_pile_up_behind_a_request_that_waits_for_a_slot(server, model, first):
    def answered():
        return server.statistics(model).inference_stats.success.count

    step(server, "single", "holder", 1, start=True)
    with stream(server) as client:
        client.send(model, 1, first, start=True, end=True)
        assert client.take(1) == [first]
        client.send("single", "waiter", 5, start=True, end=True)
        for sequence in range(1, 1201):
            client.send(model, sequence, 1, start=True, end=True)
        wait_until(lambda: answered() >= 1024)
        step(server, model, "last", 1, start=True, end=True)  # after all that has been read
        count = answered()
        step(server, "single", "holder", 1, end=True)
        assert client.take(1201) == [5, *[1] * 1200]
    assert count == 1025
