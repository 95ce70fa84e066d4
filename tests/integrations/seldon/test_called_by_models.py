"""Pipelines that a Python model calls."""

import pytest
from harness import X_TO_Y, serve, wait_until, write_model
from pipelines import (
    RESULTS_KEY_FLAG,
    fetch,
    outputs_of,
    request_of,
    results,
    write_pipelines,
    write_step,
)

# Calls the pipeline that the request's id names, and reports an error in its parameters.
CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        y, parameters = request.inputs()[0].as_numpy(), {}
        if request.request_id() != "inner":
            response = pb_utils.InferenceRequest(
                model_name=request.request_id(),
                request_id="inner",
                inputs=request.inputs(),
                requested_output_names=["Y"],
            ).exec()
            if error := response.error():
                is_unknown = error.code() == pb_utils.TritonError.UNKNOWN
                parameters = {"error": error.message(), "is_unknown": is_unknown}
            else:
                y = response.output_tensors()[0].as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)], parameters=parameters)]
"""

PIPELINES = {
    "failing": "{steps: [{name: fail}], output: {steps: [fail]}}",
    "quiet": "{steps: [{name: inc}], output: {steps: [inc.outputs.Z]}}",
    "aside": "{steps: [{name: inc}, {name: caller}], output: {steps: [inc]}}",
    "circular": "{steps: [{name: caller}], output: {steps: [caller]}}",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    write_step(models, "inc", "{'Y': X + 1}")
    write_step(models, "fail", "{'Y': 1 / 0}")
    write_model(models, "caller", X_TO_Y, CALLER)
    flag = write_pipelines(tmp_path_factory.mktemp("graphs") / "pipelines.yaml", PIPELINES)
    with serve(models, flag, RESULTS_KEY_FLAG) as server:
        yield server


def relay(server, pipeline):
    return fetch(server, "/v2/models/caller/infer", request_of(X=1) | {"id": pipeline})


@pytest.mark.parametrize(
    ("pipeline", "words"),
    [("failing", "fail : "), ("quiet", "went quiet"), ("circular", "would never end")],
)
def test_a_pipelines_failure_reaches_the_model_as_an_error(server, pipeline, words):
    parameters = relay(server, pipeline).body["parameters"]
    assert words in parameters["error"] and parameters["is_unknown"]


def test_a_side_step_that_needs_the_waiting_instance_is_no_deadlock(server):
    answer = relay(server, "aside")
    assert answer.outputs == [("Y", 2)]
    (result,) = wait_until(lambda: results(server, "aside", "request_id=inner"))
    assert outputs_of(result["response"]) == [("Y", 1)]
