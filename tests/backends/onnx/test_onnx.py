"""ONNX models answer through the real server: every datatype, batches, and large outputs."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from harness import serve, write_chain, write_ensemble, write_expression
from onnx_models import DOUBLE, write_onnx
from tritonclient.utils import InferenceServerException

ONE = "instance_group { kind: KIND_CPU count: 1 }\n"
UNBATCHED = """
input { name: "X" data_type: TYPE_FP32 dims: [-1, -1] }
output { name: "Y" data_type: TYPE_FP32 dims: [-1, -1] }
"""
# Nothing runs until six rows wait, so a test knows which requests share a batch.
SIX_ROWS = f"""{ONE}
max_batch_size: 6
dynamic_batching {{ preferred_batch_size: [6] max_queue_delay_microseconds: 60000000 }}
"""
DTYPES = {
    "bool": np.bool_,
    **{name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "float": np.float32,
    "double": np.float64,
}
LARGE = (4, 500_000)  # 8 MB of FP32

MODELS = {
    "types": (
        "({}) => ({}) {{ {} }}".format(
            ", ".join(f"{name}[n, m] in_{name}" for name in DTYPES),
            ", ".join(f"{name}[n, m] out_{name}" for name in DTYPES),
            " ".join(f"out_{name} = Identity(in_{name})" for name in DTYPES),
        ),
        ONE,
    ),
    "strings": ("(string[n, m] X) => (string[n, m] Y) { Y = StringConcat(X, X) }", SIX_ROWS),
    "bf16": (
        """(bfloat16[n, m] X) => (bfloat16[n, m] Y, float[n, m] F, string[n, m] S) {
            F = Cast<to=1>(X)  N = Neg(F)  Y = Cast<to=16>(N)  S = Cast<to=8>(X)
        }""",
        ONE,
    ),
    "scalars": (
        "(int64 N) => (int64[k] R, int64 M) <int64 one = {1}> { R = Range(one, N, one)"
        " M = Neg(N) }",
        ONE,
    ),
    "scaled": (
        "(float[n] X, float K) => (float[n] Y) { Y = Mul(X, K) }",
        SIX_ROWS
        + """
        input { name: "X" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }
        input { name: "K" data_type: TYPE_FP32 dims: [1] }
        """,
    ),
    "rankless": ("(float[] X) => (float[] Y) { Y = Neg(X) }", ONE + UNBATCHED),
    "initializer": (
        "(float[2] X, float[2] B) => (float[2] Y) <float[2] B = {10, 20}> { Y = Add(X, B) }",
        ONE
        + """
        input { name: "X" data_type: TYPE_FP32 dims: [2] }
        input { name: "B" data_type: TYPE_FP32 dims: [2] optional: true }
        """,
    ),
    "optional": (
        """(float[1] X, optional(float[1]) O) => (bool HAS, optional(float[1]) SAME) {
            HAS = OptionalHasElement(O)  SAME = Identity(O)
        }""",
        ONE,
    ),
    "two_outputs": (
        "(float[n, m] X) => (float[n, m] Y, float[n, m] Z) { Y = Add(X, X)  Z = Neg(X) }",
        SIX_ROWS,
    ),
    "lookup": (
        "(int64[n] X) => (float[n] Y) <float[3] T = {10, 20, 30}> { Y = Gather(T, X) }",
        SIX_ROWS,
    ),
    "extra_rows": ("(float[n, m] X) => (float[k, m] Y) { Y = Concat<axis=0>(X, X) }", SIX_ROWS),
    "double": (DOUBLE, ONE + UNBATCHED),
    "double_batched": (DOUBLE, SIX_ROWS),
    "misdeclared": ("(float[n, m] X) => (float[n, m] Y) { Y = Concat<axis=1>(X, X) }", ONE),
    "passthrough": ("(float[n, m] X) => (float[n, m] X, float[n, m] Y) { Y = Neg(X) }", SIX_ROWS),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("onnx")
    for name, (graph, config) in MODELS.items():
        write_onnx(repository, name, graph, config)
    write_expression(repository, "add_one", "x + 1", UNBATCHED)
    write_chain(repository, "chain", ["add_one", "double", "double", "add_one"], UNBATCHED)
    write_ensemble(
        repository,
        "fan_out",
        [("double", {"X": "X"}, {"Y": "Y"}), ("double", {"X": "X"}, {"Y": "Z"})],
        UNBATCHED + 'output { name: "Z" data_type: TYPE_FP32 dims: [-1, -1] }',
    )
    with serve(repository) as server:
        yield server


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def together(server, model, requests, outputs=None):
    """Send the requests at once. Each result is the outputs, or the exception."""
    with ThreadPoolExecutor(len(requests)) as pool:
        futures = [
            pool.submit(server.infer, model, arrays, wanted)
            for arrays, wanted in zip(requests, outputs or [()] * len(requests), strict=True)
        ]
    return [future.exception() or future.result() for future in futures]


def copied(server):
    return server.metric("pyruntime_copied_bytes")


@pytest.mark.parametrize("width", [3, 0])
def test_every_numeric_datatype_survives_even_with_no_elements(server, width):
    values = np.arange(2 * width).reshape(2, width)
    outputs = server.infer("types", {f"in_{name}": values.astype(DTYPES[name]) for name in DTYPES})
    for name, dtype in DTYPES.items():
        np.testing.assert_array_equal(outputs[f"out_{name}"], values.astype(dtype), strict=True)


def test_strings_reach_the_model_as_text_and_bad_utf8_fails_only_its_request(server):
    texts = np.array([["héllo".encode(), b""], [b"a\0b\0", "日本".encode()]], object)
    bad = np.array([[b"\xff", b"ok"]] * 2, object)
    first, refusal, last = together(server, "strings", [{"X": texts}, {"X": bad}, {"X": texts.T}])
    assert first["Y"].tolist() == (texts * 2).tolist()
    assert last["Y"].tolist() == (texts.T * 2).tolist()
    assert refusal.status() == "StatusCode.INVALID_ARGUMENT"
    assert "input 'X' must hold UTF-8" in refusal.message()


def test_bf16_is_computed_on_beside_other_types(server):
    x = np.array([[1.5, -2]], ml_dtypes.bfloat16)
    outputs = server.infer("bf16", {"X": x})
    assert outputs["Y"].tolist() == [[-1.5, 2]]
    assert outputs["S"].tolist() == [[b"1.5", b"-2"]]
    assert server.infer("bf16", {"X": x}, ["F"])["F"].tolist() == [[1.5, -2]]


def test_scalars_travel_with_one_element(server):
    outputs = server.infer("scalars", {"N": np.array([4])})
    assert {name: array.tolist() for name, array in outputs.items()} == {"R": [1, 2, 3], "M": [-4]}


@pytest.mark.parametrize("factors", [(2, 2), (2, 3)])
def test_each_request_of_a_batch_gets_its_own_scalar(server, factors):
    x = numbers(3, 1)
    requests = [{"X": x, "K": np.full((3, 1), k, np.float32)} for k in factors]
    for k, outputs in zip(factors, together(server, "scaled", requests), strict=True):
        np.testing.assert_array_equal(outputs["Y"], x * k, strict=True)


def test_a_model_that_declares_no_rank_takes_the_configured_one(server):
    x = numbers(2, 3)
    np.testing.assert_array_equal(server.infer("rankless", x)["Y"], -x)


def test_an_initializer_is_overridden_only_for_the_request_that_sends_it(server):
    x = np.array([1, 2], np.float32)
    assert server.infer("initializer", {"X": x, "B": x})["Y"].tolist() == [2, 4]
    assert server.infer("initializer", {"X": x})["Y"].tolist() == [11, 22]


def test_an_input_of_optional_type_may_be_left_out(server):
    x = np.ones(1, np.float32)
    outputs = server.infer("optional", {"X": x, "O": x})
    assert (outputs["HAS"].tolist(), outputs["SAME"].tolist()) == ([True], [1])
    outputs = server.infer("optional", {"X": x})
    assert {name: array.tolist() for name, array in outputs.items()} == {"HAS": [False]}


def test_a_batch_runs_once_and_each_request_gets_its_rows_of_its_outputs(server):
    xs = [numbers(rows, 5, seed=rows) for rows in (1, 2, 3)]
    wanted = [["Y"], ["Z"], ["Y", "Z"]]
    results = together(server, "two_outputs", [{"X": x} for x in xs], wanted)

    for x, names, outputs in zip(xs, wanted, results, strict=True):
        assert sorted(outputs) == names
        for name in names:
            np.testing.assert_array_equal(outputs[name], x + x if name == "Y" else -x)
    statistics = server.statistics("two_outputs")
    assert (statistics.inference_count, statistics.execution_count) == (6, 1)


def test_a_request_that_breaks_its_batch_fails_alone(server):
    indices = [[[0], [1]], [[2], [99]], [[2], [0]]]
    first, failure, last = together(server, "lookup", [{"X": np.array(i)} for i in indices])
    assert (first["Y"].tolist(), last["Y"].tolist()) == ([[10], [20]], [[30], [10]])
    assert failure.status() == "StatusCode.INTERNAL"
    assert "idx=99" in failure.message()


def test_an_output_with_other_rows_than_the_batch_is_never_split(server):
    for failure in together(server, "extra_rows", [{"X": numbers(3, 2)}] * 2):
        assert isinstance(failure, InferenceServerException)
        assert "output 'Y' has shape [6, 2] for a batch of 3" in failure.message()


def test_large_tensors_pass_through_onnx_steps_without_a_copy(server):
    x = numbers(*LARGE)
    before = copied(server)
    np.testing.assert_array_equal(server.infer("chain", x)["Y"], (x + 1) * 4 + 1)
    assert copied(server) == before


def test_onnx_steps_share_an_input_without_a_copy(server):
    x = numbers(*LARGE)
    before = copied(server)
    outputs = server.infer("fan_out", x)
    np.testing.assert_array_equal([outputs["Y"], outputs["Z"]], [x + x, x + x])
    assert copied(server) == before


def test_a_large_bf16_output_is_not_copied(server):
    x = numbers(*LARGE).astype(ml_dtypes.bfloat16)
    before = copied(server)
    np.testing.assert_array_equal(server.infer("bf16", {"X": x}, ["Y"])["Y"], -x)
    assert copied(server) == before


@pytest.mark.parametrize("rows", [[6], [1, 2, 3]])
def test_a_batch_copies_only_what_it_gathers(server, rows):
    xs = [numbers(count, 100_000, seed=count) for count in rows]
    before = copied(server)
    results = together(server, "double_batched", [{"X": x} for x in xs])
    for x, outputs in zip(xs, results, strict=True):
        np.testing.assert_array_equal(outputs["Y"], x + x)
    assert copied(server) - before == (sum(x.nbytes for x in xs) if len(xs) > 1 else 0)


def test_a_large_output_is_right_when_its_declared_shape_is_untrue(server):
    for seed in range(2):
        x = numbers(*LARGE, seed=seed)
        np.testing.assert_array_equal(server.infer("misdeclared", x)["Y"], np.hstack([x, x]))


@pytest.mark.parametrize("width", [2, 100_000])
def test_an_output_may_be_one_of_the_inputs(server, width):
    xs = [numbers(3, width, seed=seed) for seed in range(2)]
    for x, outputs in zip(xs, together(server, "passthrough", [{"X": x} for x in xs]), strict=True):
        np.testing.assert_array_equal([outputs["X"], outputs["Y"]], [x, -x])
