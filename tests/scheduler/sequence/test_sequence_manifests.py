"""Sequences through KServe's inference graphs and Seldon's pipelines."""

import re

import pytest
from gates import Gate
from harness import refusal, serve, wait_until, write_chain, write_expression
from inference_graphs import ask, graph, node, write_graphs
from inference_graphs import step as graph_step
from pipelines import RESULTS_KEY_FLAG, outputs_of, results, write_pipelines
from sequence_models import (
    BATCHED,
    PATIENT,
    batching,
    flags,
    step,
    stream,
    write_digits,
    write_uneven,
)
from tritonclient.utils import InferenceServerException

PIPELINES = {
    "piped": """
        steps:
          - name: uneven
          - {name: digits, inputs: [uneven.outputs.Y], tensorMap: {uneven.outputs.Y: X}}
        output: {steps: [digits]}
    """,
    "joined": """
        steps:
          - name: uneven
          - name: partial
          - name: digits
            inputs: [uneven.outputs.Y, partial.outputs.Z]
            tensorMap: {uneven.outputs.Y: X}
            inputsJoinType: outer
        output: {steps: [digits]}
    """,
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models, graphs = tmp_path_factory.mktemp("models"), tmp_path_factory.mktemp("graphs")
    write_digits(models, "digits", PATIENT)
    write_uneven(models)
    unused = 'output { name: "Z" data_type: TYPE_FP32 dims: [1] }'
    write_expression(models, "partial", "x", BATCHED + unused)
    chain = node("Sequence", "uneven", graph_step("digits", data="$response"))
    write_graphs(graphs / "kserve.yaml", graph("routed", chain))
    write_pipelines(graphs / "seldon.yaml", PIPELINES)
    with serve(models, *(f"--graph={path}" for path in graphs.iterdir())) as running:
        yield running


@pytest.mark.parametrize("model", ["routed", *PIPELINES])
def test_a_sequence_keeps_its_order_though_an_earlier_step_does_not(server, model):
    with stream(server) as client:
        for sequence in (1, "two", 1):
            client.send_all(model, sequence, [1, 2, 3, 4, 5, 6])
        assert client.take(18) == [1, 12, 123, 1234, 12345, 123456] * 3


@pytest.mark.parametrize(
    "path", ["/v2/models/routed/infer", "/v2/models/piped/infer", "/v2/pipelines/piped/infer"]
)
def test_a_sequence_goes_through_over_http(server, path):
    def send(x, **which):
        tensor = {"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [x]}
        return ask(server, path, {"inputs": [tensor], "parameters": flags("a", **which)})

    send(7, start=True)
    assert send(8, end=True).body["outputs"][0]["data"] == [78]
    assert "must specify the START" in send(9).body["error"]


def test_a_stateful_step_is_refused_where_sequences_would_mix_or_lose_their_order(tmp_path):
    write_digits(models := tmp_path / "models", "digits")
    write_expression(models, "plain", "x", BATCHED)
    write_chain(models, "chain", ["digits"], BATCHED)
    specs = {
        "inner": "{steps: [{name: chain}], output: {steps: [chain]}}",
        "fed": "{input: {externalInputs: [elsewhere]}, steps: [{name: inner}]}",
        "batched": "steps: [{name: digits, batch: {size: 2}}]",
        "after": "steps: [{name: plain, batch: {size: 2}}, {name: chain, inputs: [plain]}]",
        "before": "steps: [{name: digits}, {name: plain, inputs: [digits], batch: {size: 2}}]",
    }
    log = refusal(models, write_pipelines(tmp_path / "seldon.yaml", specs))
    found = re.findall(r"Pipeline '(\w+)'.*'digits' has sequence_batching, but (\w+ \S+)", log)
    assert dict(found) == {"fed": "what spec.input", "batched": "the batch", "after": "the batch"}


@pytest.mark.parametrize("stateful", ["gate", "digits"])
def test_a_full_backlog_refuses_new_sequences_and_lets_open_ones_end(tmp_path, stateful):
    gate = Gate(models := tmp_path / "models", "gate")
    gate.write("max_batch_size: 4\n" + (batching(PATIENT) if stateful == "gate" else ""))
    write_digits(models, "digits", PATIENT)
    write_expression(models, "plain", "x", BATCHED)
    after = ", {name: digits, inputs: [gate], tensorMap: {gate.outputs.Y: X}}"
    after = after if stateful == "digits" else ""
    spec = f"{{steps: [{{name: plain}}, {{name: gate}}{after}], output: {{steps: [plain]}}}}"
    graph_flag = write_pipelines(tmp_path / "seldon.yaml", {"p": spec})
    with serve(models, graph_flag, "--pipeline-max-backlog=1", RESULTS_KEY_FLAG) as server:
        with gate:
            assert step(server, "p", 1, 1, start=True) == 1
            with pytest.raises(InferenceServerException, match="--pipeline-max-backlog"):
                step(server, "p", 2, 9, start=True)
            assert [step(server, "p", 1, 2), step(server, "p", 1, 3, end=True)] == [2, 3]
        wait_until(lambda: len(results(server, "p", f"step={stateful}")) == 3)
        last = results(server, "p", f"step={stateful}")[2]
    assert outputs_of(last["response"]) == [("Y", 3 if stateful == "gate" else 123)]
