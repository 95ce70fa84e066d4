"""With no limit set, a hung worker is replaced once its callers have gone, and not before."""

import time

import numpy as np
import pytest
import tritonclient.grpc
from gates import Gate
from harness import infer_inputs, serve, wait_until, write_chain, write_expression
from pipelines import ask, await_results, outputs_of, write_pipelines
from python_scripts import run_in, write_scripted

LIMIT_S = 0.3

CALL_GATED = """
    inputs = [pb_utils.Tensor("X", np.float32([7]))]
    response = pb_utils.InferenceRequest("", 0, inputs, ["Y"], "awaited").exec()
    result = response.output_tensors()[0].as_numpy().tolist()
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    Gate(root, "hung").write()
    Gate(root, "awaited").write()
    Gate(root, "side").write()
    write_expression(root, "add", "x + 1")
    write_chain(root, "chain", ["hung"])
    write_scripted(root, "scripted")
    return root


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'pyruntime.serve' in sys.orig_argv:\n"
        "    from pyruntime.supervisor import worker\n"
        f"    worker.HangLimit.seconds = {LIMIT_S}\n"
    )
    spec = "{steps: [{name: add}, {name: side}], output: {steps: [add]}}"
    graph = write_pipelines(site / "pipelines.yaml", {"aside": spec})
    with serve(root, graph, env={"PYTHONPATH": str(site)}) as running:
        yield running


def test_hung_worker_is_replaced_and_the_queue_behind_it_is_served(server, root):
    with Gate(root, "hung") as gate, server.grpc_client() as client:
        inputs = infer_inputs(tritonclient.grpc, {"X": np.float32([1])})
        leaving = client.async_infer("chain", inputs, lambda result, error: None)
        wait_until(gate.executions)
        queued = gate.enqueue(server, [2])
        leaving.cancel()
        wait_until(lambda: gate.executions() == [[1], [2]])
        assert len(set(gate.pids())) == 2
    assert queued.result()["Y"].item() == 2
    assert "was killed as hung" in server.log()


def test_call_from_another_model_counts_as_waiting(server, root):
    with Gate(root, "awaited") as gate:
        waiting = gate.submit(run_in, server, CALL_GATED)
        wait_until(gate.executions)
        time.sleep(4 * LIMIT_S)
    assert waiting.result() == [7]
    assert server.metric("pyruntime_worker_restarts", model="awaited") == 0


def test_side_step_counts_as_waiting_after_its_caller_has_been_answered(server, root):
    with Gate(root, "side") as gate:
        answer = ask(server, "aside", X=3)
        wait_until(gate.executions)
        time.sleep(4 * LIMIT_S)
    (result,) = await_results(server, "aside", answer)
    assert outputs_of(result["response"]) == [("Y", 3)]
