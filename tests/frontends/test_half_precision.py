"""FP16 and BF16 in JSON, on each route. NumPy and exact arithmetic are the oracles."""

import json

import ml_dtypes
import numpy as np
import pytest
from harness import serve, signature, write_expression, write_model
from inference_graphs import chain, graph, predict, write_graphs
from mlserver_protocol import Refusal, infer, tensor
from wire import fetch

DTYPES = {"FP16": np.float16, "BF16": ml_dtypes.bfloat16}
ECHO = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        outputs = [pb_utils.Tensor.from_dlpack("Y", one.inputs()[0]) for one in requests]
        return [pb_utils.InferenceResponse([output]) for output in outputs]
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for datatype in DTYPES:
        write_model(root, datatype.lower(), signature(datatype=datatype), ECHO)
    write_expression(root, "wide", "x")
    kserve = graph("kserve", chain("wide", "fp16", "bf16", "wide"))
    graphs = write_graphs(tmp_path_factory.mktemp("graphs") / "all.yaml", kserve)
    with serve(root, f"--graph={graphs}") as server:
        yield server


def echoed(server, datatype, values):
    answer = infer(server, datatype.lower(), tensor("X", values, "np", datatype))
    return np.array(answer["outputs"][0]["data"])


def finite_values(datatype):
    """All that are not negative, in order."""
    values = np.arange(0x8000, dtype=np.uint16).view(DTYPES[datatype]).astype(np.float32)
    return values[np.isfinite(values)].astype(np.float64)


@pytest.mark.parametrize("datatype", DTYPES)
def test_a_number_becomes_the_nearest_element_with_ties_to_even(server, datatype):
    values = finite_values(datatype)
    below, above = values[:-1], values[1:]
    middle = (below + above) / 2
    sent = np.concatenate([values, np.nextafter(middle, 0), middle, np.nextafter(middle, np.inf)])
    even = np.where(np.arange(len(middle)) % 2, above, below)
    expected = np.concatenate([values, below, even, above])
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(sent))
    answer = echoed(server, datatype, (sent * signs).tolist())
    assert answer.tobytes() == (expected * signs).tobytes()


@pytest.mark.parametrize("datatype", DTYPES)
def test_what_is_not_finite_goes_through(server, datatype):
    answer = echoed(server, datatype, [np.inf, -np.inf, np.nan, None, 1e-300])
    np.testing.assert_array_equal(answer, [np.inf, -np.inf, np.nan, np.nan, 0])


@pytest.mark.parametrize(("datatype", "words"), [("FP16", "to 65504"), ("BF16", "3.4e38")])
def test_a_number_that_would_become_infinite_is_refused(server, datatype, words):
    before, largest = finite_values(datatype)[-2:]
    limit = largest + (largest - before) / 2
    assert echoed(server, datatype, [np.nextafter(limit, 0)]) == largest
    with pytest.raises(Refusal, match=f"{words}.* for {datatype} element 1"):
        echoed(server, datatype, [0, -limit])
    status, answer = predict(server, datatype.lower(), {"instances": [limit]})
    assert (status, words in answer["error"]) == (400, True)


@pytest.mark.parametrize("model", ["fp16", "bf16", "kserve"])
def test_v1_carries_them_between_steps_of_other_types(server, model):
    body = {"instances": [1.5, -3, None]}
    assert predict(server, model, body) == (200, {"predictions": body["instances"]})


def test_a_step_is_not_given_a_number_that_its_type_cannot_hold(server):
    status, answer = predict(server, "kserve", {"instances": [1e6]})
    assert (status, "65504" in json.dumps(answer)) == (400, True)


@pytest.mark.parametrize("model", ["fp16", "bf16"])
@pytest.mark.parametrize("value", [1.5, [1.5, -3]])
def test_generate_carries_them(server, model, value):
    reply = fetch(server.http, f"/v2/models/{model}/generate", json.dumps({"X": value}).encode())
    assert reply.json()["Y"] == value
