"""An output of the wrong name, type or shape is the fault of the model that gave it."""

import pytest
from harness import X_TO_Y, serve, signature, wait_until, write_chain, write_ensemble, write_model
from pipelines import fetch, request_of, write_pipelines

# Its input picks what it returns.
PRODUCER = """
import numpy as np
import triton_python_backend_utils as pb_utils

ONE = np.ones(1, np.float32)
CASES = [
    {"Y": ONE, "Z": ONE},
    {"y": ONE},
    {"result": ONE},
    {"y": ONE, "Z": ONE},
    {"Y": np.ones(1, np.float64)},
    {"Y": np.ones((2, 2), np.float32)},
    {"Z": ONE},
    {"Z": ONE, "scratch": ONE},
]

class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            outputs = CASES[int(request.inputs()[0].as_numpy()[0])]
            response = pb_utils.InferenceResponse([pb_utils.Tensor(*o) for o in outputs.items()])
            if {through_sender}:
                request.get_response_sender().send(response, flags=1)
                return None
            return [response]
"""
SOUND, MISSPELT, RENAMED, ONE_MISSPELT, WRONG_TYPE, WRONG_SHAPE, LEFT_OUT, WITH_EXTRA = range(8)

CONSUMER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        counts = (np.array([len(one.inputs())], np.float32) for one in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", n)]) for n in counts]
"""

PIPELINE = """
    steps:
      - {name: maker}
      - {name: reader, inputs: [maker.outputs.Y], tensorMap: {maker.outputs.Y: X}}
    output: {steps: [reader]}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name, sends in ("maker", "False"), ("sender", "True"):
        write_model(models, name, signature("X", "YZ"), PRODUCER.replace("{through_sender}", sends))
    write_model(models, "reader", X_TO_Y, CONSUMER)
    optional = 'input { name: "X" data_type: TYPE_FP32 dims: [-1] optional: true }\n'
    write_model(models, "lenient", optional + signature("", "Y"), CONSUMER)
    for name in "chain", "fused":
        write_chain(models, name, ["maker", "reader"])
    write_chain(models, "relaxed", ["maker", "lenient"])
    write_chain(models, "alone", ["maker"])
    write_chain(models, "nested", ["alone", "reader"])
    write_ensemble(models, "direct", [("reader", {"X": "X"}, {"Y": "Y"})])
    flag = write_pipelines(tmp_path_factory.mktemp("graphs") / "p.yaml", {"pipeline": PIPELINE})
    with serve(models, flag, "--fuse-steps=fused") as server:
        yield server


def ask(server, model, case):
    return fetch(server, f"/v2/models/{model}/infer", request_of(X=case))


@pytest.mark.parametrize("model", ["maker", "sender"])
@pytest.mark.parametrize(
    ("case", "name"), [(MISSPELT, "y"), (RENAMED, "result"), (ONE_MISSPELT, "y")]
)
def test_a_misnamed_output_is_the_models_error_and_is_logged(server, model, case, name):
    answer = ask(server, model, case)
    assert answer.status == 500
    assert f"model '{model}' returned '{name}'" in answer.error and "'Y'" in answer.error
    wait_until(lambda: f"model '{model}' returned '{name}'" in server.log())


@pytest.mark.parametrize("case", [MISSPELT, WRONG_TYPE, WRONG_SHAPE])
@pytest.mark.parametrize(
    ("graph", "blame"),
    [
        ("chain", "step 'maker': "),
        ("fused", "step 'maker': "),
        ("nested", "step 'alone': "),
        ("pipeline", "maker : "),
    ],
)
def test_a_graph_blames_the_step_that_gave_a_wrong_output(server, graph, blame, case):
    answer = ask(server, graph, case)
    assert answer.status == 500
    assert blame in answer.error and "step 'reader'" not in answer.error
    assert ask(server, graph, SOUND).outputs == [("Y", 1)]


@pytest.mark.parametrize("graph", ["chain", "fused"])
def test_an_ensemble_blames_the_step_that_left_out_what_the_next_requires(server, graph):
    answer = ask(server, graph, LEFT_OUT)
    assert answer.status == 500
    assert "step 'maker': " in answer.error and "no output 'Y'" in answer.error


def test_an_output_may_be_left_out_on_purpose(server):
    assert ask(server, "maker", LEFT_OUT).outputs == [("Z", 1)]
    assert ask(server, "relaxed", LEFT_OUT).outputs == [("Y", 0)]
    for _ in range(2):
        assert ask(server, "maker", WITH_EXTRA).outputs == [("Z", 1)]
    assert wait_until(lambda: server.log().count("'scratch'")) == 1


@pytest.mark.parametrize("model", ["maker", "alone"])
def test_a_client_gets_an_output_in_its_true_type_and_shape(server, model):
    assert ask(server, model, WRONG_TYPE).body["outputs"][0]["datatype"] == "FP64"
    assert ask(server, model, WRONG_SHAPE).body["outputs"][0]["shape"] == [2, 2]


@pytest.mark.parametrize("graph", ["direct", "pipeline"])
def test_a_clients_own_wrong_input_is_still_its_error(server, graph):
    request = {"inputs": [{"name": "X", "datatype": "FP64", "shape": [1], "data": [0]}]}
    assert fetch(server, f"/v2/models/{graph}/infer", request).status == 400
