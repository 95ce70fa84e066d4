"""With --kafka-steps: one server has the pipelines, and another has the models."""

import json

import pytest
from brokers import cluster, request, topics_of
from harness import refusal, serve
from pipelines import ask, fetch, request_of, write_pipelines, write_step
from tritonclient.grpc import service_pb2

SPECS = {
    "chain": "{steps: [{name: double}, {name: inverse, inputs: [double], "
    "tensorMap: {double.outputs.Y: X}}], output: {steps: [inverse]}}",
    "both": "{steps: [{name: double}, {name: near}], output: {steps: [double, near]}}",
    "outer": "{steps: [{name: chain}], output: {steps: [chain]}}",
    "loop": "{allowCycles: true, maxStepRevisits: 9, steps: [{name: count, "
    "inputs: [loop.inputs, count.outputs.X], inputsJoinType: any}], "
    "output: {steps: [count.outputs.Y]}}",
}
MODELS = ("double", "inverse", "near", "count", "chain")
STEPS = "--kafka-steps=true"


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("kafka")) as topics:
        yield topics


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory, kafka):
    far, near = tmp_path_factory.mktemp("far"), tmp_path_factory.mktemp("near")
    write_step(far, "double", "{'Y': 2 * X}")
    write_step(far, "inverse", "{'Y': 1 / float(X[0])}")
    write_step(far, "count", "{'X': X + 1} if X[0] < 3 else {'Y': X}", outputs=("X", "Y"))
    write_step(near, "near", "{'Y': X + len(request.headers().get('x-tenant', ''))}")
    graph = write_pipelines(tmp_path_factory.mktemp("graphs") / "pipelines.yaml", SPECS)
    flags = [*kafka.flags(*topics_of(SPECS, MODELS), more="message.max.bytes=1000000"), STEPS]
    with serve(far, *flags), serve(near, graph, *flags) as server:
        yield server


def test_a_record_passes_through_each_steps_topics(kafka):
    key = kafka.ask("chain", request("order-7", X=2), b"2.chain.a", {"x-request-id": b"a"})

    result = kafka.next("pipeline.chain.outputs", key)

    assert (result.outputs, result.response.id) == ([("Y", 0.25)], "order-7")
    assert result.headers.keys() == {"x-request-id", "pipeline", "x-pipeline-version"}
    between = kafka.next("model.double.outputs", key)
    assert (between.outputs, between.partition) == ([("Y", 4)], 2)
    sent = kafka.next("model.inverse.inputs", key)
    assert (sent.headers["pipeline"], sent.headers["x-request-id"]) == (b"chain", b"a")
    message = service_pb2.ModelInferRequest.FromString(sent.value)
    assert (message.model_name, message.id, message.inputs[0].name) == ("inverse", "order-7", "X")


def test_http_and_grpc_reach_steps_on_either_server(server):
    answer = fetch(server, "/v2/pipelines/both/infer", request_of(X=5), {"x-tenant": "abc"})
    assert answer.outputs == [("Y", 10), ("Y", 8)]
    assert server.infer("chain", [2])["Y"].tolist() == [0.25]
    assert server.metric("pyruntime_graph_step_success", model="both", step="double") == 1


def test_a_step_may_be_a_pipeline_or_run_again(server):
    assert ask(server, "outer", X=2).outputs == [("Y", 0.25)]
    assert ask(server, "loop", X=0).outputs == [("Y", 3)]


def test_records_with_one_key_get_their_own_answers(kafka):
    for n in range(1, 41):
        kafka.ask("both", request(str(n), X=n), b"same")
    kafka.await_commits("pipeline.both.inputs")

    results = {one.response.id: one.outputs for one in kafka.whole("pipeline.both.outputs")}
    assert results == {str(n): [("Y", 2 * n), ("Y", n)] for n in range(1, 41)}


def test_a_sequences_requests_reach_a_step_on_one_partition_and_in_order(kafka):
    marks = {"parameters": {"sequence_id": "call-7"}}
    keys = [kafka.ask("chain", json.dumps(request_of(X=n) | marks)) for n in range(1, 13)]
    kafka.await_commits("pipeline.chain.inputs")

    sent = [one for one in kafka.whole("model.inverse.inputs") if one.key in keys]
    assert [one.key for one in sent] == keys
    assert len({one.partition for one in sent}) == 1


def test_a_steps_error_is_reported_once_and_reaches_the_caller(kafka, server):
    key = kafka.ask("chain", request(X=0))
    kafka.await_commits("pipeline.chain.inputs")

    [error] = [one.error for one in kafka.whole("errors.errors") if one.key == key]
    assert error[0] == "inverse"
    assert kafka.next("pipeline.chain.outputs", key).error == error
    answer = ask(server, "chain", X=0)
    assert (answer.status, answer.error) == (400, f"inverse : {error[1]}")


def test_a_request_too_large_for_a_steps_topic_is_an_error(server):
    tensor = {"name": "X", "datatype": "FP32", "shape": [300_000], "data": [1] * 300_000}
    error = fetch(server, "/v2/pipelines/chain/infer", {"inputs": [tensor]}).error
    assert error.startswith("double : cannot send the request")


_AS_REQUEST = json.dumps(request_of(X=3))
_AS_RESPONSE = json.dumps({"model_name": "m", "outputs": request_of(X=3)["inputs"]})


@pytest.mark.parametrize(
    ("value", "declared"),
    [
        (_AS_REQUEST, None),
        (f"\n {_AS_REQUEST}", None),
        (_AS_REQUEST, "json/inferModelRequest"),
        (_AS_RESPONSE, None),
        (_AS_RESPONSE, "json/inferModelResponse"),
    ],
)
def test_a_model_answers_json_in_json(kafka, value, declared):
    key = f"{value}{declared}".encode()
    kafka.send(
        "model.double.inputs", value, key, {"seldon-infer-type": declared} if declared else {}
    )

    response = json.loads(kafka.next("model.double.outputs", key).value)

    assert (response["model_name"], response["outputs"][0]["data"]) == ("double", [6])


def test_a_model_takes_another_models_response(kafka):
    message = service_pb2.ModelInferResponse(model_name="other")
    message.outputs.add(name="X", datatype="FP32", shape=[1]).contents.fp32_contents.append(7)
    headers = {"seldon-infer-type": "proto/InferModelResponse"}
    kafka.send("model.double.inputs", message.SerializeToString(), b"chained", headers)
    assert kafka.next("model.double.outputs", b"chained").outputs == [("Y", 14)]


@pytest.mark.parametrize(
    ("value", "headers", "message"),
    [
        ('{"inputs": [', {}, "cannot read the record's value"),
        (request(X=1), {"seldon-infer-type": "avro"}, "expected one of proto/InferModelRequest"),
    ],
)
def test_a_models_bad_record_goes_to_the_errors_topic(kafka, value, headers, message):
    kafka.send("model.double.inputs", value, message, headers)
    step, text = kafka.next("errors.errors", message.encode()).error
    assert step == "double"
    assert message in text
    kafka.await_commits("model.double.inputs")


def test_pipelines_that_call_each_other_are_still_refused(kafka, tmp_path):
    specs = {"ping": "steps: [{name: pong}]", "pong": "steps: [{name: ping}]"}
    (tmp_path / "models").mkdir()
    graph = write_pipelines(tmp_path / "loop.yaml", specs)
    assert "call each other in a loop" in refusal(tmp_path / "models", graph, *kafka.flags(), STEPS)
