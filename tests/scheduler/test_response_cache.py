"""The response cache, as clients and the statistics see it."""

import numpy as np
import pytest
import tritonclient.http
from harness import (
    X_TO_Y,
    infer_inputs,
    refusal,
    serve,
    write_chain,
    write_expression,
    write_model,
)
from pipelines import fetch, request_of, write_pipelines
from tritonclient.utils import InferenceServerException

ON = "response_cache { enable: true }"
CACHED = X_TO_Y + ON

# Every run gives other outputs, so an answer that comes twice came from the cache.
COUNTER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    runs = 0

    def execute(self, requests):
        self.runs += 1
        if "fail" in requests[0].parameters():
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError(f"run {self.runs}"))]
        outputs = [pb_utils.Tensor(name, np.float32([self.runs])) for name in "YZ"]
        return [pb_utils.InferenceResponse(outputs, parameters={"run": self.runs})]
"""
COUNTER_TENSORS = """
input { name: "X" data_type: TYPE_FP32 dims: [-1, -1] }
input { name: "W" data_type: TYPE_FP32 dims: [-1] optional: true }
output { name: "Y" data_type: TYPE_FP32 dims: [1] }
output { name: "Z" data_type: TYPE_FP32 dims: [1] }
"""
RESHAPED = """
max_batch_size: 4
input { name: "X" data_type: TYPE_FP32 dims: [-1, 1] }
output { name: "Y" data_type: TYPE_FP32 dims: [1, -1] reshape { shape: [-1, 1] } }
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("cached")
    write_model(root, "counter", COUNTER_TENSORS + ON, COUNTER)
    write_model(root, "uncached", COUNTER_TENSORS, COUNTER)
    write_expression(root, "counted", "x", RESHAPED + ON)
    write_expression(root, "in_place", "np.add(x, 1, out=x)")
    write_expression(root, "cached_in_place", "np.add(x, 1, out=x)", CACHED)
    write_chain(root, "overwrites", ["cached_in_place", "in_place"])
    write_chain(root, "cached_chain", ["in_place", "in_place"], CACHED)
    write_expression(root, "user", "x * int(request.headers()['x-user'])", CACHED)
    specs = {"by-user": "{steps: [{name: user}], output: {steps: [user]}}"}
    graph = write_pipelines(tmp_path_factory.mktemp("graphs") / "pipeline.yaml", specs)
    with serve(root, graph, "--cache-config=local,size=4000000") as running:
        yield running


def run(server, x, model="counter", outputs=(), extra=None, **options):
    """Which run of the model the answer came from."""
    arrays = {"X": np.atleast_2d(np.float32(x)), **(extra or {})}
    return next(iter(server.infer(model, arrays, outputs, **options).values()))[0]


def test_a_pipelines_step_shares_answers_only_between_callers_with_the_same_headers(server):
    for user in (1, 2, 1):
        answer = fetch(server, "/v2/pipelines/by-user/infer", request_of(X=1), {"x-user": user})
        assert answer.outputs == [("Y", user)]
    assert server.statistics("user").inference_stats.cache_hit.count == 1


def test_a_request_that_comes_again_is_answered_from_the_cache(server):
    first = run(server, [1], request_id="a")
    assert run(server, [1], request_id="b", priority=1) == first
    with server.http_client() as client:
        inputs = infer_inputs(tritonclient.http, {"X": np.float32([[1]])})
        result = client.infer("counter", inputs, request_id="c")
    assert result.as_numpy("Y") == [first]
    assert result.get_response()["id"] == "c"
    assert result.get_response()["parameters"] == {"run": first}


def test_only_models_that_ask_are_cached(server):
    assert run(server, [1], "uncached") != run(server, [1], "uncached")
    assert server.statistics("uncached").inference_stats.cache_miss.count == 0


def test_whatever_can_change_the_answer_is_in_the_key(server):
    def runs():
        return [
            run(server, [2, 3]),
            run(server, [2, 4]),
            run(server, [[2], [3]]),
            run(server, [2, 3], outputs=["Z"]),
            run(server, [2, 3], extra={"W": np.float32([])}),
            run(server, [2, 3], parameters={"a": 1}),
            run(server, [2, 3], parameters={"a": True}),
            run(server, [2, 3], parameters={"a": "1"}),
            run(server, [2, 3], parameters={"b": 1}),
        ]

    first = runs()
    assert len(set(first)) == len(first)
    assert runs() == first


def test_the_order_of_inputs_and_parameters_does_not_matter(server):
    arrays, parameters = {"X": np.float32([[5]]), "W": np.float32([6])}, {"a": 1, "b": 2}
    answers = []
    with server.http_client() as client:
        for order in (list, reversed):
            inputs = infer_inputs(tritonclient.http, dict(order(arrays.items())))
            result = client.infer("counter", inputs, parameters=dict(order(parameters.items())))
            answers.append(result.as_numpy("Y"))
    assert answers[0] == answers[1]


def test_errors_and_sequences_are_not_cached(server):
    messages = set()
    for _ in range(2):
        with pytest.raises(InferenceServerException) as caught:
            run(server, [7], parameters={"fail": True})
        messages.add(caught.value.message())
    assert len(messages) == 2
    assert run(server, [7], sequence_id=1) != run(server, [7], sequence_id=1)


def test_the_least_recently_used_entry_goes_first(server):
    a, b, c = (np.full(400_000, value) for value in range(3))  # two of them fit
    first_a, first_b = run(server, a), run(server, b)
    assert run(server, a) == first_a
    run(server, c)
    too_large = np.zeros(1_000_001)
    assert run(server, too_large) != run(server, too_large)
    assert run(server, a) == first_a
    assert run(server, b) != first_b


@pytest.mark.parametrize("count", [4, 100_000])
def test_steps_that_overwrite_their_inputs_corrupt_no_entry(server, count):
    before = server.statistics("cached_in_place").inference_stats.cache_hit.count
    for x in (0, 0, 1, 2, 0, 1):
        y = server.infer("overwrites", np.full(count, x))["Y"]
        np.testing.assert_array_equal(y, np.full(count, x + 2))
    assert server.statistics("cached_in_place").inference_stats.cache_hit.count == before + 3


def test_an_ensembles_hit_runs_no_step(server):
    before = server.statistics("in_place").execution_count
    assert [server.infer("cached_chain", [1])["Y"][0] for _ in range(3)] == [3, 3, 3]
    assert server.statistics("in_place").execution_count == before + 2


def test_a_hit_is_a_success_but_no_inference(server):
    for _ in range(3):
        assert server.infer("counted", np.ones((2, 3, 1)))["Y"].shape == (2, 1, 3)
    counts = server.statistics("counted")
    times = counts.inference_stats
    assert (counts.inference_count, counts.execution_count) == (2, 1)
    assert (times.success.count, times.queue.count, times.compute_infer.count) == (3, 3, 1)
    assert (times.cache_hit.count, times.cache_miss.count) == (2, 1)


def test_a_reload_drops_the_entries_of_the_model_and_of_its_ensembles(tmp_path):
    write_expression(tmp_path, "step", "x + 1", CACHED)
    write_chain(tmp_path, "inner", ["step"])
    write_chain(tmp_path, "outer", ["inner"], CACHED)
    flags = ["--cache-config=local,size=100000", "--model-control-mode=explicit", "--load-model=*"]
    with serve(tmp_path, *flags) as server, server.grpc_client() as client:
        assert server.infer("outer", [0])["Y"] == server.infer("step", [0])["Y"] == [1]
        write_expression(tmp_path, "step", "x + 10", CACHED)
        client.load_model("step")
        assert server.infer("outer", [0])["Y"] == server.infer("step", [0])["Y"] == [10]


def test_without_the_flag_the_model_runs_each_time_and_the_log_says_so(tmp_path):
    write_model(tmp_path, "counter", COUNTER_TENSORS + ON, COUNTER)
    with serve(tmp_path) as server:
        assert run(server, [1]) != run(server, [1])
        assert server.log().count("--cache-config") == 1


def test_a_decoupled_model_cannot_be_cached(tmp_path):
    write_expression(tmp_path, "m", "x", CACHED + "model_transaction_policy { decoupled: true }")
    assert "response_cache" in refusal(tmp_path, "--cache-config=local,size=100000")
