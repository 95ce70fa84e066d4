"""Sequences through ensembles and models' calls, and across reloads."""

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from harness import (
    infer_inputs,
    serve,
    wait_until,
    write_chain,
    write_ensemble,
    write_model,
)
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
    write_uneven,
)
from tritonclient.utils import InferenceServerException

ALL_VERSIONS = "version_policy { all {} }"

CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [
            pb_utils.InferenceRequest(
                model_name=CALLEE,
                inputs=request.inputs(),
                requested_output_names=["Y"],
                correlation_id=request.correlation_id(),
                flags=request.flags(),
            ).exec()
            for request in requests
        ]
"""

# At 1, it first sends 2 through its ensemble, in the same sequence.
REENTRANT = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        if x.item() == 1:
            answer = pb_utils.InferenceRequest(
                model_name="looped",
                inputs=[pb_utils.Tensor("X", x + 1)],
                requested_output_names=["Y"],
                correlation_id=requests[0].correlation_id(),
            ).exec()
            return [answer]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])]
"""

# Streams the digits of X as a sequence of their own.
SPLITTER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        digits = "%d" % request.inputs()[0].as_numpy().item()
        for index, digit in enumerate(digits):
            is_last = index == len(digits) - 1
            flags = {"sequence_id": digits, "sequence_start": index == 0, "sequence_end": is_last}
            y = pb_utils.Tensor("Y", np.array([[digit]], np.float32))
            response = pb_utils.InferenceResponse([y], parameters=flags)
            request.get_response_sender().send(response, is_last)
"""


def write_caller(repository, name, callee, config=BATCHED):
    write_model(repository, name, config, f"CALLEE = {callee!r}\n{CALLER}")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(models):
    write_digits(models, "digits", PATIENT)
    write_uneven(models)
    write_chain(models, "chain", ["uneven", "digits"], BATCHED)
    write_chain(models, "nested", ["uneven", "chain"], BATCHED)
    write_narrow(models, ["uneven", "digits"])
    write_caller(models, "caller", "chain", BATCHED + batching("oldest {}"))
    write_caller(models, "selfish", "selfish", BATCHED + batching("oldest {}"))
    write_model(models, "reentrant", BATCHED + "instance_group { count: 3 }", REENTRANT)
    write_chain(models, "looped", ["reentrant", "digits"], BATCHED)
    write_digits(models, "growing", PATIENT, extra=ALL_VERSIONS)

    steps = [("digits", {"X": "X"}, {"Y": "Y"}), ("uneven", {"X": "X"}, {"Y": "Z"})]
    write_ensemble(
        models, "forked", steps, BATCHED + 'output { name: "Z" data_type: TYPE_FP32 dims: [1] }'
    )
    write_model(models, "splitter", BATCHED + DECOUPLED, SPLITTER)
    write_chain(models, "split", ["splitter", "digits"], BATCHED)

    write_digits(models, "changing", PATIENT, "oldest { max_candidate_sequences: 8 }")
    write_chain(models, "inner", ["uneven", "changing"], BATCHED)
    write_chain(models, "outer", ["inner"], BATCHED)
    write_caller(models, "asker", "changing")
    with serve(models, "--model-control-mode=explicit", "--load-model=*") as running:
        yield running


@pytest.mark.parametrize("model", ["chain", "nested", "narrow", "caller"])
def test_a_sequence_keeps_its_order_though_an_earlier_step_does_not(server, model):
    with stream(server) as client:
        for sequence in (1, "two", 1):
            client.send_all(model, sequence, [1, 2, 3, 4, 5, 6])
        assert client.take(18) == [1, 12, 123, 1234, 12345, 123456] * 3


def test_a_sequence_goes_through_nested_ensembles_over_http(server):
    inputs = infer_inputs(tritonclient.http, {"X": np.array([[7]], np.float32)})
    with server.http_client() as client:
        client.infer("nested", inputs, **flags("a", start=True))
        assert client.infer("nested", inputs, **flags("a", end=True)).as_numpy("Y") == 77
        with pytest.raises(InferenceServerException, match=r"\[400\].*must specify the START"):
            client.infer("nested", inputs, **flags("a"))


def test_a_stateful_step_runs_though_its_output_is_not_asked_for(server):
    assert server.infer("forked", [[7]], ["Z"], **flags(1, start=True)).keys() == {"Z"}
    assert step(server, "forked", 1, 8, end=True) == 78


def test_a_steps_response_parameters_make_a_sequence_for_the_next(server):
    with stream(server) as client:
        client.send("split", 0, 4711)
        assert client.take(4) == [4, 47, 471, 4711]


def test_a_model_that_calls_its_own_sequence_fails_and_does_not_hang(server):
    with pytest.raises(InferenceServerException, match="would never end"):
        step(server, "selfish", 1, 1, start=True)


def test_a_step_that_calls_its_own_ensembles_sequence_fails_and_does_not_hang(server):
    step(server, "looped", 1, 7, start=True)
    with pytest.raises(InferenceServerException, match="would never end"):
        step(server, "looped", 1, 1, client_timeout=30)
    assert step(server, "looped", 1, 8, end=True) == 78


def test_a_version_that_was_the_latest_keeps_only_the_sequences_that_are_still_its(server, models):
    step(server, "growing", "named", 7, start=True, model_version="1")
    for sequence in ("kept", "restarted"):
        step(server, "growing", sequence, 7, start=True)
    write_digits(models, "growing", PATIENT, extra=ALL_VERSIONS, sign=-1, version=2)
    with server.grpc_client() as client:
        client.load_model("growing")

    for sequence in ("named", "restarted"):
        assert step(server, "growing", sequence, 1, start=True, end=True) == -1
        with pytest.raises(InferenceServerException, match="must specify the START"):
            step(server, "growing", sequence, 8)
    assert step(server, "growing", "named", 8, end=True, model_version="1") == 78
    step(server, "growing", "kept", 5, start=True, model_version="2")
    assert step(server, "growing", "kept", 8, end=True) == 78
    assert step(server, "growing", "kept", 8, end=True, model_version="2") == -58


def workers_of(server, model):
    return {one.pid for one in server.workers(model)}


def test_open_sequences_finish_on_the_old_version_which_then_stops(server, models):
    routes = ["changing", "inner", "outer", "asker"]
    for route in routes:
        step(server, route, route, 7, start=True)
    step(server, "outer", "restarted", 7, start=True)
    old_workers = workers_of(server, "changing")
    assert old_workers

    write_digits(models, "changing", PATIENT, sign=-1, version=2)
    with server.grpc_client() as client:
        client.load_model("changing")
        inputs = infer_inputs(tritonclient.grpc, {"X": np.array([[6]], np.float32)})
        for version in ("", "1"):
            result = client.infer("changing", inputs, version, **flags("changing"))
            assert result.get_response().model_version == "1"

    assert step(server, "outer", "restarted", 8, start=True) == -8
    assert step(server, "outer", "restarted", 9, end=True) == -89
    for route in routes:
        assert step(server, route, "new", 9, start=True, end=True) == -9
    assert [step(server, route, route, 8, end=True) for route in routes] == [7668, 78, 78, 78]
    wait_until(lambda: not old_workers & workers_of(server, "changing"))


def test_an_unload_does_not_wait_for_open_sequences(server):
    step(server, "outer", "left", 7, start=True)
    with server.grpc_client() as client:
        client.unload_model("changing")
    wait_until(lambda: not workers_of(server, "changing"))
