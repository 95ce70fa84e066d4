"""Requests of different lengths share a padded batch, and no client can tell."""

import logging
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from batches import FOUR_ROWS, in_one_batch
from config_parameters import parameter
from harness import serve, write_model
from onnx_models import onnx_model, write_onnx

from pyruntime.backends.base import Instance
from pyruntime.backends.onnx.backend import OnnxBackend
from pyruntime.config.errors import ConfigError
from pyruntime.config.read import read_config, to_dict
from pyruntime.config.validation import finish_config


def text_model(outputs, body, more_inputs=""):
    """`x` is a number for each token, and `m` the mask. `mean` is their masked mean."""
    return f"""(int64[n, t] input_ids, int64[n, t] attention_mask{more_inputs}) => ({outputs})
    <int64[1] along = {{1}}, int64[1] last = {{2}}, int64[1] zero = {{0}}, int64 first = {{1}},
     float one = {{1}}, float far = {{10000}}> {{
        ids = Cast <to = 1> (input_ids)
        x = Sin(ids)
        m = Cast <to = 1> (attention_mask)
        hidden = Sub(m, one)
        penalty = Mul(hidden, far)
        scores = Add(x, penalty)
        weights = Softmax <axis = 1> (scores)
        weighted = Mul(x, weights)
        mean = ReduceSum(weighted, along)
        {body}
    }}"""


def pooled(body, more_inputs=""):
    return text_model("float[n, 1] Y", body, more_inputs)


ENCODER = text_model(
    "float[n, t] tokens, float[n, k] twelve, float[n, t, t] pairs",
    """tokens = Add(x, mean)
    count = Constant <value = int64[2] {1, 12}> ()
    twelve = Tile(mean, count)
    column = Unsqueeze(tokens, last)
    row = Unsqueeze(tokens, along)
    pairs = Mul(column, row)""",
)
POSITIONS = pooled(
    "p = Cast <to = 1> (position_ids)  q = Mul(p, weighted)  Y = ReduceSum(q, along)",
    ", int64[n, t] position_ids",
)
LENGTH = "size = Shape <start = 1> (x)  length = Cast <to = 1> (size)"


def with_table(rows, index):
    """Fails for an index of `rows` or more."""
    return pooled(f"""{LENGTH}
        rows = Constant <value = int64[1] {{{rows}}}> ()
        table = Expand(one, rows)
        found = Gather(table, {index})
        factor = ReduceMax <keepdims = 0> (found)
        Y = Mul(mean, factor)""")


def tokens(*masks):
    mask = np.array(masks, np.int64)
    ids = np.random.default_rng(mask.shape).integers(1, 1000, mask.shape)
    return {"input_ids": ids, "attention_mask": mask}


def alone(graph, inputs):
    session = onnxruntime.InferenceSession(onnx_model(graph).SerializeToString())
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, inputs), strict=True))


def assert_same(outputs, expected):
    assert outputs.keys() == expected.keys()
    for name, array in outputs.items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5, strict=True)


def completed_parameters(tmp_path, graph, config=None):
    folder = write_onnx(tmp_path, "m", graph, config)
    backend = OnnxBackend(Instance("m", 1, folder, "m_0", 4))
    completed = backend.complete_config(to_dict(read_config(folder)))
    return {key: value["string_value"] for key, value in completed["parameters"].items()}


LISTED = """max_batch_size: 8  dynamic_batching {}
input { name: "input_ids" data_type: TYPE_INT64 dims: [-1] }
input { name: "attention_mask" data_type: TYPE_INT64 dims: [-1] }
output { name: "tokens" data_type: TYPE_FP32 dims: [-1] }
output { name: "twelve" data_type: TYPE_FP32 dims: [12] }
output { name: "pairs" data_type: TYPE_FP32 dims: [-1, -1] }
"""


@pytest.mark.parametrize("config", [None, "max_batch_size: 2", LISTED])
def test_a_model_that_obeys_its_mask_is_padded_by_default(tmp_path, config):
    found = completed_parameters(tmp_path, ENCODER, config)
    assert found["pad_inputs"] == "input_ids=0, attention_mask=0"
    assert found["trim_outputs"] == "tokens=1, pairs=1, pairs=2"


@pytest.mark.parametrize("graph", [POSITIONS, with_table(50, "input_ids")])
def test_position_ids_and_a_small_vocabulary_pass_the_trial(tmp_path, graph):
    assert completed_parameters(tmp_path, graph)["trim_outputs"] == "none"


def test_padding_stops_at_the_longest_length_that_the_model_was_seen_to_take(tmp_path):
    assert completed_parameters(tmp_path, with_table(100, "size"))["max_padded_length"] == "64"


CHANGES = "padding changes its output 'Y'"
DOUBTFUL = {
    "pools over padding": (pooled("Y = ReduceMean(x, along)"), CHANGES),
    "divides by the length": (pooled(f"{LENGTH}  Y = Div(mean, length)"), CHANGES),
    "reads the last position": (
        pooled("end = Neg(along)  Y = Gather <axis = 1> (x, end)"),
        CHANGES,
    ),
    "leaks a little": (
        pooled(f"{LENGTH}  leak = Div(length, far)  Y = Add(mean, leak)"),
        CHANGES,
    ),
    "changes past a length": (
        pooled(f"""{LENGTH}  limit = Constant <value = float {{50}}> ()
            is_long = Greater(length, limit)  other = Neg(mean)
            Y = Where(is_long, other, mean)"""),
        CHANGES,
    ),
    "counts positions from the end": (
        text_model(
            "float[n, t] Y",
            "ones = Cos(ids)  place = CumSum <reverse = 1> (ones, first)  Y = Add(x, place)",
        ),
        CHANGES,
    ),
    "attends only to near tokens": (
        text_model(
            "float[n, t] Y",
            """ones = Pow(m, zero)  place = CumSum(ones, first)
            column = Unsqueeze(place, last)  row = Unsqueeze(place, along)
            offset = Sub(column, row)  distance = Abs(offset)
            window = Constant <value = float {16}> ()  is_near = Less(distance, window)
            near = Cast <to = 1> (is_near)  keys = Unsqueeze(m, along)  seen = Mul(near, keys)
            logits = Mul(seen, far)  attention = Softmax <axis = 2> (logits)
            values = Unsqueeze(x, along)  parts = Mul(attention, values)
            Y = ReduceSum <keepdims = 0> (parts, last)""",
        ),
        CHANGES,
    ),
    "has a longer output": (
        text_model("float[n, u] Y", "Y = Concat <axis = 1> (x, mean)"),
        "does not simply follow the length",
    ),
    "gives a label": (text_model("int64[n, 1] Y", "Y = Cast <to = 7> (mean)"), "too coarse"),
    "is saturated": (
        pooled("average = ReduceMean(ids, along)  Y = Sigmoid(average)"),
        "the same for different",
    ),
    "takes two texts": (
        pooled("Y = Identity(mean)", ", int64[n, u] decoder_input_ids"),
        "not one text's",
    ),
    "refuses a short text": (pooled("Y = Gather <axis = 1> (x, last)"), "refused made-up texts"),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_doubtful_model_is_not_padded_and_the_log_says_why(tmp_path, caplog, case):
    graph, reason = DOUBTFUL[case]
    with caplog.at_level(logging.INFO):
        assert completed_parameters(tmp_path, graph, "max_batch_size: 4") == {}
    assert reason in caplog.text


def test_padding_can_be_turned_off(tmp_path):
    found = completed_parameters(tmp_path, ENCODER, parameter("pad_inputs", "none"))
    assert found == {"pad_inputs": "none"}


# Each takes frames along its last axis, and shows in WIDTH how long its batch was.
FRAMES = """(float[n, 2, t] X) => (float[n, 2, u] Y, float[n, 2] TOP, float[n, 2] WIDTH)
<int64[1] last = {2}, float zero = {0}> {
    Y = %s
    TOP = ReduceMax <keepdims = 0> (X, last)
    size = Shape <start = 2> (X)
    width = Cast <to = 1> (size)
    zeros = Mul(TOP, zero)
    WIDTH = Add(zeros, width)
}"""
PAD_FRAMES = FOUR_ROWS + parameter("pad_inputs", "X=-inf") + parameter("trim_outputs", "Y")

TOKENIZER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request.inputs()[0].as_numpy()[0, 0]) for request in requests]

    def respond(self, text):
        ids = np.array([list(text)], np.int64)
        mask = pb_utils.Tensor("attention_mask", np.ones_like(ids))
        return pb_utils.InferenceResponse([pb_utils.Tensor("input_ids", ids), mask])
"""
TEXT = 'max_batch_size: 4 input { name: "TEXT" data_type: TYPE_STRING dims: [1] }'
TOKENS = """
output { name: "input_ids" data_type: TYPE_INT64 dims: [-1] }
output { name: "attention_mask" data_type: TYPE_INT64 dims: [-1] }
"""
PIPELINE = """
output { name: "tokens" data_type: TYPE_FP32 dims: [-1] }
ensemble_scheduling {
  step {
    model_name: "tokenizer" model_version: -1
    input_map { key: "TEXT" value: "TEXT" }
    output_map { key: "input_ids" value: "ids" }
    output_map { key: "attention_mask" value: "mask" }
  }
  step {
    model_name: "encoder" model_version: -1
    input_map { key: "input_ids" value: "ids" }
    input_map { key: "attention_mask" value: "mask" }
    output_map { key: "tokens" value: "tokens" }
  }
}
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_onnx(root, "encoder", ENCODER, FOUR_ROWS)
    write_onnx(root, "bare", ENCODER)
    write_onnx(root, "frames", FRAMES % "Neg(X)", PAD_FRAMES)
    write_onnx(root, "doubled", FRAMES % "Concat <axis = 2> (X, X)", PAD_FRAMES)
    budget = parameter("max_batch_tokens", "20")
    write_onnx(root, "budget", FRAMES % "Neg(X)", PAD_FRAMES + budget)
    write_model(root, "tokenizer", f'backend: "python" {TEXT} {TOKENS}', TOKENIZER)
    (write_model(root, "pipeline", f'platform: "ensemble" {TEXT} {PIPELINE}') / "1").mkdir()
    with serve(root) as server:
        yield server


@pytest.mark.parametrize(
    "requests",
    [
        # The longest has as many tokens as the output "twelve" has values.
        [tokens([1] * length) for length in (11, 12, 10, 9)],
        [tokens([1] * 9, [1] * 4 + [0] * 5), tokens([1] * 10), tokens([1] * 11)],
        [tokens([0] * 9), tokens([0] * 3 + [1] * 7), tokens([1] * 11), tokens([1] * 10)],
    ],
    ids=["plain", "with their own padding", "with masks that more zeros would change"],
)
def test_requests_of_mixed_length_share_a_batch_and_get_their_own_answers(server, requests):
    before = server.statistics("encoder").execution_count
    for inputs, future in zip(requests, in_one_batch(server, "encoder", requests), strict=True):
        assert_same(future.result(), alone(ENCODER, inputs))
    assert server.statistics("encoder").execution_count == before + 1


def test_texts_from_a_tokenizer_share_a_batch(server):
    texts = [b"a short text", b"another text", b"one more text", b"the last one!!"]
    before = server.statistics("encoder").execution_count

    def embed(text):
        return server.infer("pipeline", {"TEXT": np.array([[text]], object)})["tokens"]

    with ThreadPoolExecutor(4) as pool:
        for text, answer in zip(texts, pool.map(embed, texts), strict=True):
            ids = np.array([list(text)])
            expected = alone(ENCODER, {"input_ids": ids, "attention_mask": np.ones_like(ids)})
            np.testing.assert_allclose(answer, expected["tokens"], atol=1e-5)
    assert server.statistics("encoder").execution_count == before + 1


def test_a_model_with_no_config_answers_any_mix_of_requests_as_it_would_alone(server):
    random = np.random.default_rng(0)
    shapes = zip(random.integers(1, 3, 120), random.integers(1, 14, 120), strict=True)
    requests = [tokens(*(random.random(shape) < 0.9)) for shape in shapes]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda inputs: server.infer("bare", inputs), requests))
    for inputs, answer in zip(requests, answers, strict=True):
        assert_same(answer, alone(ENCODER, inputs))


def frames(*shapes):
    random = np.random.default_rng(0)
    return [{"X": -random.random((rows, 2, length), np.float32)} for rows, length in shapes]


def test_the_config_says_what_to_pad_with_and_what_to_cut_back(server):
    requests = frames((1, 9), (2, 10), (1, 11))
    for inputs, future in zip(requests, in_one_batch(server, "frames", requests), strict=True):
        outputs = future.result()
        np.testing.assert_array_equal(outputs["Y"], -inputs["X"], strict=True)
        np.testing.assert_array_equal(outputs["TOP"], inputs["X"].max(axis=2))
        assert (outputs["WIDTH"] == 11).all()


def test_an_output_that_cannot_be_cut_back_has_each_request_run_alone(server):
    requests = frames((1, 9), (2, 10), (1, 11))
    for inputs, future in zip(requests, in_one_batch(server, "doubled", requests), strict=True):
        np.testing.assert_array_equal(future.result()["Y"], np.tile(inputs["X"], 2))


def test_a_batch_leaves_when_its_tokens_are_spent(server):
    futures = in_one_batch(server, "budget", frames((1, 9), (1, 10), (4, 11)))
    assert [future.result()["WIDTH"].max() for future in futures] == [10, 10, 11]


def padding(inputs, outputs="tokens"):
    return LISTED + parameter("pad_inputs", inputs) + parameter("trim_outputs", outputs)


@pytest.mark.parametrize(
    ("config", "problem"),
    [
        (padding("ids=0"), "names 'ids', but the inputs are ['input_ids', 'attention_mask']"),
        (padding("input_ids"), "needs a number to pad 'input_ids' with, as in 'input_ids=0'"),
        (padding("input_ids=0, input_ids=1"), "names 'input_ids' twice"),
        (padding("input_ids=0.5"), "pads 'input_ids' with 0.5, which TYPE_INT64 cannot hold"),
        (padding("input_ids=-1").replace("INT64", "UINT8"), "which TYPE_UINT8 cannot hold"),
        (padding("input_ids=0").replace("[-1]", "[8]", 1), "must have exactly one -1"),
        (padding("input_ids=0", "pairs"), "write 'pairs=1' or 'pairs=2'"),
        (padding("input_ids=0", "twelve"), "whose dims are [12]; leave it out"),
        (LISTED + parameter("pad_inputs", "input_ids=0"), "needs 'trim_outputs' too"),
        (LISTED + parameter("trim_outputs", "tokens"), "needs 'pad_inputs' too"),
        (LISTED + parameter("max_batch_tokens", "0"), "must be a whole number above 0"),
        (padding("input_ids=0").replace("dynamic_batching {}", ""), "and dynamic_batching"),
        (padding("input_ids=0").replace("dynamic", "sequence"), "with sequence_batching"),
        (padding("input_ids=0").replace("]", "] allow_ragged_batch: true", 1), "keep one way"),
    ],
)
def test_bad_parameters_are_refused_with_their_cause(tmp_path, config, problem):
    folder = write_onnx(tmp_path, "m", ENCODER, config)
    with pytest.raises(ConfigError) as refusal:
        finish_config(read_config(folder), folder)
    assert problem in str(refusal.value)
