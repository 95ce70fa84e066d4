"""Requests of different shapes share a batch, and batch inputs say where each one lies."""

import re

import numpy as np
import pytest
from batches import FOUR_ROWS, in_one_batch
from harness import refusal, serve, write_model
from onnx_models import write_onnx
from tritonclient.utils import InferenceServerException

from pyruntime.config.errors import ConfigError
from pyruntime.config.read import read_config
from pyruntime.config.validation import finish_config

RAGGED_X = 'input { name: "X" data_type: TYPE_FP32 dims: [-1, -1] allow_ragged_batch: true }'
Y = 'output { name: "Y" data_type: TYPE_FP32 dims: [-1, -1] }'
SCATTER_Y = 'batch_output { target_name: "Y" source_input: "X" }'
NEGATE = "(float[n] X) => (float[n] Y) { Y = Neg(X) }"

SHAPES = [(2, 3, 1), (1, 2, 2), (1, 0, 5)]
KINDS = {
    "BATCH_ELEMENT_COUNT": [6, 4, 0],
    "BATCH_ACCUMULATED_ELEMENT_COUNT": [6, 10, 10],
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": [0, 6, 10, 10],
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": [0] * 6,
    "BATCH_ITEM_SHAPE": [[3, 1], [3, 1], [2, 2], [0, 5]],
    "BATCH_ITEM_SHAPE_FLATTEN": [3, 1, 3, 1, 2, 2, 0, 5],
}

LISTS_INPUTS = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        seen = [[(t.name(), t.shape()) for t in request.inputs()] for request in requests]
        text = pb_utils.Tensor("SEEN", np.array([[repr(seen)]], object))
        return [pb_utils.InferenceResponse([text]) for _ in requests]
"""


def batch_input(kind, data_type="TYPE_INT32"):
    fields = f'kind: {kind} target_name: "B" data_type: {data_type} source_input: "X"'
    return f"batch_input {{ {fields} }}"


def write_echo(repository, kind, data_type, element):
    """A model that gives each row a copy of the whole batch input."""
    axes = ["k", "r"][: np.ndim(KINDS[kind])]
    graph = f"""(float[n] X, float[rows, 1] ROW, {element}[{", ".join(axes)}] B)
        => (float[n] Y, {element}[rows, {", ".join(axes)}] ECHO) <int64[1] zero = {{0}}> {{
        Y = Neg(X)
        count = Shape<end=1>(ROW)  each = Shape(B)  shape = Concat<axis=0>(count, each)
        one = Unsqueeze(B, zero)  ECHO = Expand(one, shape)
    }}"""
    tensors = f"""
        input {{ name: "ROW" data_type: TYPE_FP32 dims: [1] }}
        output {{ name: "ECHO" data_type: {data_type} dims: {[-1] * len(axes)} }}
    """
    config = FOUR_ROWS + RAGGED_X + Y + tensors + SCATTER_Y + batch_input(kind, data_type)
    write_onnx(repository, f"{kind}_{element}", graph, config)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("ragged")
    for kind in KINDS:
        write_echo(repository, kind, "TYPE_INT32", "int32")
    write_echo(repository, "BATCH_ELEMENT_COUNT", "TYPE_FP32", "float")
    config = FOUR_ROWS + RAGGED_X + Y + SCATTER_Y
    write_onnx(repository, "negate", NEGATE, config)
    positives = "(float[n] X) => (float[k] Y) { keep = Cast<to=9>(X)  Y = Compress(X, keep) }"
    write_onnx(repository, "drops_zeros", positives, config)
    strings = "(string[n] X) => (string[n] Y) { Y = StringConcat(X, X) }"
    write_onnx(repository, "strings", strings, config.replace("FP32", "STRING"))
    seen = 'output { name: "SEEN" data_type: TYPE_STRING dims: [1] }'
    config = FOUR_ROWS + RAGGED_X + seen + batch_input("BATCH_ELEMENT_COUNT")
    write_model(repository, "python", config, LISTS_INPUTS)
    with serve(repository) as server:
        yield server


def numbers(shape, first=1):
    return np.arange(first, first + np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize(
    ("kind", "element"), [*((kind, "int32") for kind in KINDS), ("BATCH_ELEMENT_COUNT", "float")]
)
def test_a_batch_input_describes_the_batch(server, kind, element):
    requests = [
        {"X": numbers(shape, 100 * i), "ROW": numbers((shape[0], 1))}
        for i, shape in enumerate(SHAPES)
    ]
    futures = in_one_batch(server, f"{kind}_{element}", requests)
    for arrays, future in zip(requests, futures, strict=True):
        np.testing.assert_array_equal(future.result()["Y"], -arrays["X"], strict=True)
        assert future.result()["ECHO"].tolist() == [KINDS[kind]] * len(arrays["X"])


def test_a_lone_request_is_flattened_too(server):
    x = numbers((4, 300, 400))
    np.testing.assert_array_equal(server.infer("negate", {"X": x})["Y"], -x, strict=True)


def test_strings_are_ragged_too(server):
    first, second = np.array([[[b"a", b"bc"]]], object), np.full((3, 1, 1), b"d", object)
    futures = in_one_batch(server, "strings", [{"X": first}, {"X": second}])
    assert [one.result()["Y"].tolist() for one in futures] == [
        [[[b"aa", b"bcbc"]]],
        [[[b"dd"]]] * 3,
    ]


def test_an_output_that_cannot_be_divided_fails_only_the_request_at_fault(server):
    requests = [{"X": numbers((1, 1, 3), first=0)}, {"X": numbers((3, 2, 1))}]
    bad, good = in_one_batch(server, "drops_zeros", requests)
    np.testing.assert_array_equal(good.result()["Y"], requests[1]["X"], strict=True)
    with pytest.raises(InferenceServerException, match=r"'Y' has 2 elements.* needs 3"):
        bad.result()


def test_a_python_model_gets_each_request_as_it_was_sent(server):
    futures = in_one_batch(server, "python", [{"X": numbers(shape)} for shape in SHAPES])
    seen = futures[0].result()["SEEN"].item().decode()
    assert seen == repr([[("X", list(shape))] for shape in SHAPES])


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("batch_input {}", "batch_input needs one source_input, not 0"),
        (batch_input("BATCH_ITEM_SHAPE", "TYPE_INT64"), "data_type of TYPE_INT32 or TYPE_FP32"),
        (batch_input(9), "batch_input has kind 9"),
        (batch_input(0).replace('"X"', '"Z"'), "source_input 'Z', which is not an input"),
        (batch_input(0).replace('"B"', '"X"'), "makes 'X', so clients cannot send it"),
        (SCATTER_Y * 2, "batch_output has target_name 'Y' 2 times"),
        (SCATTER_Y.replace('"Y"', '"Z"'), "target_name 'Z', which is not an output"),
        ((Y + SCATTER_Y).replace('"Y"', '"Z"').replace("[", "[2, "), "which has only [-1, -1]"),
    ],
)
def test_a_batch_tensor_that_cannot_be_made_is_refused(tmp_path, extra, message):
    folder = write_model(tmp_path, "m", 'backend: "onnxruntime"' + RAGGED_X + Y + extra)
    with pytest.raises(ConfigError, match=re.escape(message)):
        finish_config(read_config(folder), folder)


@pytest.mark.parametrize(
    ("graph", "extra", "message"),
    [
        (NEGATE.replace("[n]", "[n, m]"), "", "'X' has shape [-1, -1] in the model, but as a"),
        (NEGATE, batch_input("BATCH_ELEMENT_COUNT"), "the model has no input 'B'"),
        (
            NEGATE.replace("X)", "X, float[k] B)", 1),
            batch_input("BATCH_ELEMENT_COUNT"),
            "'B' is TYPE_INT32 in the configuration, but the model has TYPE_FP32",
        ),
    ],
)
def test_a_model_that_cannot_take_the_batch_does_not_load(tmp_path, graph, extra, message):
    write_onnx(tmp_path, "m", graph, FOUR_ROWS + RAGGED_X + Y + SCATTER_Y + extra)
    assert message in refusal(tmp_path)
