"""Whatever in the server reads a tensor's bytes, when the tensor is on a GPU."""

import json
import queue

import numpy as np
import pytest
import tritonclient.grpc
from gpu_models import ADD_ONE, WHERE, copied, numbers, serve_on_gpus, write_executor, write_step
from harness import X_TO_Y, infer_inputs, wait_until, write_chain, write_expression, write_model
from pipelines import (
    RESULTS_KEY_FLAG,
    ask,
    await_results,
    fetch,
    request_of,
    results,
    write_pipelines,
)

DECOUPLED = X_TO_Y + "model_transaction_policy { decoupled: true }"

# Sends X + 0, X + 1, ..., from one buffer, and every third from the host.
STREAMER = """
(request,) = requests
sender, x = request.get_response_sender(), self.on_gpu(request.inputs()[0])
y = self.empty(x.shape)
for n in range(100):
    toy.add(x, n, y)
    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", y if n % 3 else y.get())]))
sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

STATEFUL = (
    X_TO_Y
    + """
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  state {
    input_name: "IN" output_name: "OUT" data_type: TYPE_FP32 dims: [50000]
    initial_state { name: "zeros" data_type: TYPE_FP32 dims: [50000] zero_data: true }
    use_same_buffer_for_input_output: IN_PLACE
  }
}
"""
)

# Adds X to its state. Answers with whether the state was on the host, and with its last number.
ACCUMULATOR = """
(request,) = requests
x, state = (pb_utils.get_input_tensor_by_name(request, name) for name in ("X", "IN"))
total = self.on_gpu(state)
toy.add(total, x.as_numpy()[0], total)
y = pb_utils.Tensor("Y", np.float32([state.is_cpu(), total.get()[-1]]))
return [pb_utils.InferenceResponse([y, pb_utils.Tensor("OUT", total)])]
"""

# On the CPU. Answers with the first number of every input that it has had.
RECORDER = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    seen = []

    def execute(self, requests):
        self.seen += [requests[0].inputs()[0].as_numpy()[0]]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32(self.seen))])]
"""

PIPELINES = {
    "gathering": """
        steps:
          - {name: first}
          - {name: last, inputs: [first], tensorMap: {first.outputs.Y: X}, batch: {size: 2}}
        output: {steps: [first]}
    """,
    "side": """
        steps: [{name: first}, {name: last, inputs: [first], tensorMap: {first.outputs.Y: X}}]
        output: {steps: [first]}
    """,
}

GRAPH = """
apiVersion: serving.kserve.io/v1alpha1
kind: InferenceGraph
metadata: {name: switched}
spec:
  nodes:
    root:
      routerType: Sequence
      steps:
        - {serviceName: first}
        - {serviceName: last, data: $response, condition: 'outputs.0.data.#(>5)'}
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in ("first", "last"):
        write_step(root, name, ADD_ONE)
    write_step(root, "where", WHERE)
    write_chain(root, "to_where", ["first", "where"])
    write_step(root, "cached", ADD_ONE, X_TO_Y + "response_cache { enable: true }")
    write_chain(root, "via_cached", ["first", "cached", "last"])
    write_executor(root, "streamer", STREAMER, DECOUPLED)
    write_expression(root, "numpy", "x")
    write_chain(root, "stream_to_numpy", ["streamer", "numpy"])
    write_chain(root, "stream_to_gpu", ["streamer", "last"])
    write_step(
        root, "either", "y = self.on_gpu(tensor) if tensor.as_numpy()[0] % 2 else tensor.as_numpy()"
    )
    write_model(root, "recorder", X_TO_Y + "instance_group { kind: KIND_CPU }", RECORDER)
    write_chain(root, "recorded", ["either", "recorder"])
    write_executor(root, "in_place", ACCUMULATOR, STATEFUL.replace("IN_PLACE", "true"))
    write_executor(root, "protected", ACCUMULATOR, STATEFUL.replace("IN_PLACE", "false"))
    return root


@pytest.fixture(scope="module")
def server(root, gpu_env, tmp_path_factory):
    graphs = tmp_path_factory.mktemp("graphs")
    write_pipelines(graphs / "pipelines.yaml", PIPELINES)
    (graphs / "graph.yaml").write_text(GRAPH)
    flags = f"--graph={graphs}", "--cache-config=local,size=1000000", RESULTS_KEY_FLAG
    with serve_on_gpus(root, *flags, env=gpu_env) as server:
        yield server


def stream(server, model, requests, count):
    results = queue.Queue()
    with server.grpc_client() as client:
        client.start_stream(lambda result, error: results.put(error or result.as_numpy("Y")))
        for x in requests:
            client.async_stream_infer(model, infer_inputs(tritonclient.grpc, {"X": np.float32(x)}))
        return [results.get(timeout=30).tolist() for _ in range(count)]


def test_json_and_classification_are_made_from_a_gpus_output(server):
    body = {"inputs": [{"name": "X", "datatype": "FP32", "shape": [2], "data": [1, 2]}]}
    assert fetch(server, "/v2/models/first/infer", body).outputs == [("Y", 2, 3)]
    body["outputs"] = [{"name": "Y", "parameters": {"classification": 1}}]
    assert fetch(server, "/v2/models/first/infer", body).outputs == [("Y", "3.000000:1")]


def test_a_cached_step_is_answered_from_the_cache(server):
    for x in ([1, 2], [5, 6], [1, 2]):
        assert server.infer("via_cached", x)["Y"].tolist() == [x[0] + 3, x[1] + 3]
    assert server.statistics("cached").inference_stats.cache_hit.count == 1


@pytest.mark.parametrize(
    ("model", "added"), [("streamer", 0), ("stream_to_numpy", 0), ("stream_to_gpu", 1)]
)
def test_a_stream_keeps_its_order_and_each_responses_values(server, model, added):
    assert stream(server, model, [[0.5]], 100) == [[0.5 + n + added] for n in range(100)]


def test_a_request_on_the_host_does_not_overtake_one_that_is_being_moved(server):
    answers = stream(server, "recorded", [[n] for n in range(40)], 40)
    assert max(answers, key=len) == list(range(40))


@pytest.mark.parametrize(("model", "copies"), [("in_place", 0), ("protected", 200_000)])
def test_a_sequences_state_stays_on_the_gpu(server, model, copies):
    def step(x, **flags):
        return server.infer(model, [x], sequence_id=7, **flags)["Y"].tolist()

    assert step(1, sequence_start=True) == [True, 1]
    before = copied(server, model)
    assert step(2) == [False, 3]
    assert copies <= copied(server, model) - before < copies + 100
    assert step(4, sequence_end=True) == [False, 7]


def test_a_pipeline_gathers_a_batch_from_a_gpus_outputs(server):
    ask(server, "gathering", X=1)
    ask(server, "gathering", X=5)
    (result,) = wait_until(lambda: results(server, "gathering"))
    assert json.dumps(result).count("[3.0, 7.0]") == 1


def test_a_side_steps_result_is_kept(server):
    answer = ask(server, "side", X=1)
    assert answer.outputs == [("Y", 2)]
    (result,) = await_results(server, "side", answer)
    assert json.dumps(result).count("[3.0]") == 1


def test_a_graphs_condition_reads_a_gpus_output(server):
    assert server.infer("switched", [9])["Y"].tolist() == [11]
    before = server.statistics("last").execution_count
    fetch(server, "/v2/models/switched/infer", request_of(X=1))
    assert server.statistics("last").execution_count == before


def test_a_trace_has_the_tensors_and_leaves_them_on_the_gpu(root, gpu_env, tmp_path):
    settings = f"triton,file={tmp_path / 'trace'}", "rate=1", "level=TENSORS"
    flags = [f"--trace-config={one}" for one in settings]
    flags += ["--model-control-mode=explicit", "--load-model=to_where"]
    with serve_on_gpus(root, *flags, env=gpu_env) as server:
        assert server.infer("to_where", numbers(2))["Y"].tolist() == [0]
    tensors = [one for one in json.loads((tmp_path / "trace").read_text()) if "tensor" in one]
    between = [
        one["activity"] for one in tensors if json.loads(f"[{one['tensor']['data']}]") == [1, 2]
    ]
    assert sorted(between) == ["TENSOR_BACKEND_OUTPUT", "TENSOR_QUEUE_INPUT"]
