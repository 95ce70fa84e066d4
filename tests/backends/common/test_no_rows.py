"""A request with no rows gets an answer with none, from models that would fail on it."""

import json

import numpy as np
import pytest
import tritonclient.http
from harness import infer_inputs, serve, signature, write_chain
from inference_graphs import chain, graph, predict, write_graphs
from mlserver_protocol import infer, tensor
from onnx_models import write_onnx
from wire import fetch

# It reads its first row, so it fails on none.
FIRST = """(float[n, m] X) => (float[n, m] Y) <int64[1] zero = {0}> {
    first = Gather(X, zero)
    nothing = Sub(first, first)
    Y = Add(X, nothing)
}"""
PAIR = "(float[n, 3] X, int64[n, 1] N) => (float[n, 3] Y) { Y = Neg(X) }"
COUNT = "(float[n] X) => (int64[k] Y) { Y = Shape(X) }"
ONE = "instance_group { count: 1 }\n"
BATCHES = "max_batch_size: 4\n"
RAGGED = """
input { name: "X" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
output { name: "Y" data_type: TYPE_FP32 dims: [-1] }
batch_output { source_input: "X" target_name: "Y" }
"""
NONE = np.empty((0, 3), np.float32)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    three = BATCHES + signature(fields="dims: [3]")
    fixed = FIRST.replace("n, m", "n, 3")
    write_onnx(root, "fixed", fixed, ONE + three)
    write_onnx(root, "variable", FIRST, ONE + BATCHES + signature())
    write_onnx(root, "unbatched", fixed, ONE + signature(fields="dims: [-1, 3]"))
    write_onnx(
        root, "ragged", "(float[n] X) => (float[n] Y) { Y = Neg(X) }", ONE + BATCHES + RAGGED
    )
    write_onnx(root, "pair", PAIR, ONE)
    write_onnx(root, "count", COUNT, ONE + 'input { name: "X" data_type: TYPE_FP32 dims: [-1] }')
    write_chain(root, "ensemble", ["variable", "unbatched", "fixed"], three)
    kserve = graph("kserve", chain("fixed", "unbatched"))
    graphs = write_graphs(tmp_path_factory.mktemp("graphs") / "all.yaml", kserve)
    with serve(root, f"--graph={graphs}") as server:
        yield server


@pytest.mark.parametrize("model", ["fixed", "variable", "unbatched", "ragged", "ensemble"])
def test_the_outputs_have_no_rows_and_their_own_widths(server, model):
    assert server.infer(model, NONE)["Y"].shape == (0, 3)
    sent = tensor("X", [], None, "FP32", [0, 3])
    assert infer(server, model, sent)["outputs"] == [sent | {"name": "Y"}]


@pytest.mark.parametrize("model", ["fixed", "unbatched", "pair", "ensemble", "kserve"])
def test_no_instances_give_no_predictions(server, model):
    assert predict(server, model, {"instances": []}) == (200, {"predictions": []})


def test_a_steps_empty_predictions_are_the_next_ones_input(server):
    assert predict(server, "kserve", {"predictions": []}) == (200, {"predictions": []})


def test_no_rows_go_through_generate_binary_data_and_classification(server):
    reply = fetch(server.http, "/v2/models/fixed/generate", json.dumps({"X": []}).encode())
    assert reply.json()["Y"] == []
    with server.http_client() as client:
        result = client.infer("fixed", infer_inputs(tritonclient.http, {"X": NONE}))
        assert result.as_numpy("Y").shape == (0, 3)
    wanted = [{"name": "Y", "parameters": {"classification": 2}}]
    answer = infer(server, "fixed", tensor("X", [], None, "FP32", [0, 3]), outputs=wanted)
    assert answer["outputs"][0]["shape"] == [0, 2]


def test_a_model_that_does_not_batch_keeps_its_own_answer_to_an_empty_tensor(server):
    assert server.infer("count", np.empty(0))["Y"].tolist() == [0]
