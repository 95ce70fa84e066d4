"""Pipelines on Seldon's topics."""

import json
import random

import numpy as np
import pytest
from brokers import PARTITIONS, cluster, request, topics_of
from gates import Gate
from harness import serve, wait_until
from pipelines import ask, request_of, write_pipelines, write_step
from tritonclient.grpc import service_pb2

WINDOW = 8
SPECS = {
    "chain": "{steps: [{name: double}, {name: inverse, inputs: [double], "
    "tensorMap: {double.outputs.Y: X}}], output: {steps: [inverse]}}",
    "after": "{input: {externalInputs: [chain], tensorMap: {chain.outputs.Y: X}}, "
    "steps: [{name: double}], output: {steps: [double]}}",
    "watched": "{steps: [{name: double}, {name: inverse}], output: {steps: [double]}}",
    "slow": "{steps: [{name: gate}], output: {steps: [gate]}}",
    "slow-side": "{steps: [{name: double}, {name: gate}], output: {steps: [double]}}",
    "source": "{steps: [{name: double}], output: {steps: [double]}}",
    "slow-fed": "{input: {externalInputs: [source.inputs]}, steps: [{name: gate}], "
    "output: {steps: [gate]}}",
    "sized": "{steps: [{name: zeros}], output: {steps: [zeros]}}",
    "sink": "{steps: [{name: double}]}",
    "passing": "{steps: [{name: double}], output: {steps: [double]}}",
}
MODELS = ("double", "inverse", "zeros", "gate")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kafka")


@pytest.fixture(scope="module")
def kafka(folder):
    with cluster(folder) as topics:
        yield topics


@pytest.fixture(scope="module")
def gate(folder):
    return Gate(folder / "models", "gate").write()


@pytest.fixture(scope="module", autouse=True)
def server(folder, kafka, gate):
    models = folder / "models"
    write_step(models, "double", "{'Y': 2 * X}")
    write_step(models, "inverse", "{'Y': 1 / float(X[0])}")
    write_step(models, "zeros", "{'Y': [0] * int(X[0])}")
    flags = [
        write_pipelines(folder / "pipelines.yaml", SPECS),
        *kafka.flags(*topics_of(SPECS, MODELS), session_ms=6000, more="message.max.bytes=1000000"),
        f"--pipeline-max-backlog={WINDOW}",
        "--model-control-mode=explicit",
        "--load-model=*",
    ]
    with serve(models, *flags) as server:
        yield server


def errors_of(kafka, key):
    return [one.error for one in kafka.whole("errors.errors") if one.key == key]


def test_a_result_keeps_the_key_the_id_and_the_headers(kafka):
    headers = {"x-request-id": b"r-1", "traceparent": b"00-ab", "Odd": b"\xff", "empty": None}
    key = kafka.ask("chain", request("order-7", X=2), headers=headers)

    result = kafka.next("pipeline.chain.outputs", key)

    assert result.outputs == [("Y", 0.25)]
    assert (result.response.id, result.response.model_name) == ("order-7", "")
    assert result.headers == headers | {"pipeline": b"chain", "x-pipeline-version": b"1"}


def test_raw_contents_are_read(kafka):
    message = service_pb2.ModelInferRequest(raw_input_contents=[np.float32(4).tobytes()])
    message.inputs.add(name="X", datatype="FP32", shape=[1])
    key = kafka.ask("chain", message.SerializeToString())
    assert kafka.next("pipeline.chain.outputs", key).outputs == [("Y", 0.125)]


@pytest.mark.parametrize(
    ("key", "partition"),
    [(b"2.chain.a", 2), (b"99.chain.b", PARTITIONS - 1), (b"chain.3", 0), (b"\xff\x00", 0)],
)
def test_a_result_goes_to_the_partition_that_its_key_names(kafka, key, partition):
    kafka.ask("chain", request(X=1), key, partition=1)
    assert kafka.next("pipeline.chain.outputs", key).partition == partition


def test_a_record_needs_no_key(kafka):
    kafka.send("pipeline.chain.inputs", request(X=8), None, {"pipeline": "chain"})
    assert kafka.next("pipeline.chain.outputs", None).outputs == [("Y", 0.0625)]


def test_a_record_needs_no_header_but_must_not_name_another_pipeline(kafka):
    kafka.send("pipeline.chain.inputs", request(X=1), b"bare")
    kafka.send("pipeline.chain.inputs", request(X=1), b"other", {"pipeline": "after"})

    assert kafka.next("pipeline.chain.outputs", b"bare").outputs == [("Y", 0.5)]
    assert "names 'after'" in kafka.next("errors.errors", b"other").error[1]


@pytest.mark.parametrize(
    ("pipeline", "value", "step", "message"),
    [
        ("chain", b"\xff\xfe not protobuf", "chain", "cannot read the record's value"),
        ("chain", None, "chain", "has no value"),
        ("chain", request(WRONG=1), "double", "WRONG"),
        ("chain", request(X=0), "inverse", "division by zero"),
        ("chain", request("no tensors"), "chain", "nothing can reach the output"),
        ("sized", request(X=300_000), "sized", "message.max.bytes"),
    ],
)
def test_a_bad_record_goes_to_both_topics_and_blocks_nothing(kafka, pipeline, value, step, message):
    bad, good = kafka.ask(pipeline, value), kafka.ask(pipeline, request(X=1))
    kafka.await_commits(f"pipeline.{pipeline}.inputs")

    [error] = errors_of(kafka, bad)
    assert error[0] == step
    assert message in error[1]
    assert not error[1].startswith(f"{step} : ")
    assert kafka.next(f"pipeline.{pipeline}.outputs", bad).error == error
    assert kafka.next(f"pipeline.{pipeline}.outputs", good).outputs


def test_each_damaged_record_gets_one_answer(kafka):
    draw = random.Random(6)
    samples = [request("id", X=2), json.dumps(request_of(X=2) | {"parameters": {"a": 1}}).encode()]
    keys = []
    for _ in range(300):
        value = bytearray(draw.choice(samples))
        for _ in range(draw.randint(1, 3)):
            value[draw.randrange(len(value))] = draw.randrange(256)
        keys.append(kafka.ask("passing", bytes(value)))
    kafka.await_commits("pipeline.passing.inputs")

    answered = [one.key for one in kafka.whole("pipeline.passing.outputs") if one.key in keys]
    assert sorted(answered) == sorted(keys)


def test_an_error_is_sent_even_if_the_records_headers_leave_it_no_room(kafka):
    key = kafka.ask("chain", b"\xff", headers={"x-request-id": b"big", "bulk": bytes(999_800)})
    error = kafka.next("errors.errors", key)
    assert (error.error[0], error.headers["x-request-id"]) == ("chain", b"big")


def test_a_fed_pipeline_publishes_under_its_own_name(kafka):
    key = kafka.ask("chain", request(X=2), b"1.chain.fed", {"traceparent": b"00-cd"})

    result = kafka.next("pipeline.after.outputs", key)

    assert (result.outputs, result.partition) == ([("Y", 0.5)], 1)
    assert (result.headers["pipeline"], result.headers["traceparent"]) == (b"after", b"00-cd")


def test_a_side_step_publishes_on_its_models_topic_and_reports_an_error_once(kafka):
    good, bad = kafka.ask("watched", request(X=4)), kafka.ask("watched", request(X=0))
    kafka.await_commits("pipeline.watched.inputs")

    assert kafka.next("model.inverse.outputs", good).outputs == [("Y", 0.25)]
    assert [step for step, _ in errors_of(kafka, bad)] == ["inverse"]


def test_what_an_http_caller_does_not_wait_for_is_published_by_its_request_id(kafka, server):
    fed, side = ask(server, "chain", X=2), ask(server, "watched", X=2)

    assert kafka.next("pipeline.after.outputs", fed.request_id.encode()).outputs == [("Y", 0.5)]
    assert kafka.next("model.inverse.outputs", side.request_id.encode()).outputs == [("Y", 0.5)]


def test_a_pipeline_without_an_output_publishes_only_its_steps(kafka):
    key = kafka.ask("sink", request(X=3))
    kafka.await_commits("pipeline.sink.inputs")

    assert kafka.next("model.double.outputs", key).outputs == [("Y", 6)]
    assert not kafka.whole("pipeline.sink.outputs")
    assert not errors_of(kafka, key)


@pytest.mark.parametrize(
    ("pipeline", "last_topic"),
    [
        ("slow", "pipeline.slow.outputs"),
        ("slow-side", "model.gate.outputs"),
        ("source", "pipeline.slow-fed.outputs"),
    ],
)
def test_a_slow_step_holds_back_the_consumer_and_its_offsets(
    kafka, server, gate, pipeline, last_topic
):
    inputs = f"pipeline.{pipeline}.inputs"
    with gate:
        keys = {kafka.ask(pipeline, request(X=n), partition=n % PARTITIONS) for n in range(60)}
        wait_until(lambda: gate.waiting(server) >= WINDOW - 1)
        kafka.next("pipeline.chain.outputs", kafka.ask("chain", request(X=1)))

        assert gate.waiting(server) <= WINDOW
        assert kafka.committed(inputs) == [0] * PARTITIONS

    kafka.await_commits(inputs)
    assert keys <= {one.key for one in kafka.whole(last_topic)}


def test_a_backlog_full_of_http_requests_drops_no_records_side_step(kafka, server, gate):
    with gate:
        wait_until(lambda: ask(server, "slow-side", X=1).status == 503)
        key = kafka.ask("slow-side", request(X=5))
        kafka.next("pipeline.slow-side.outputs", key)

    assert kafka.next("model.gate.outputs", key).outputs == [("Y", 5)]


def test_records_wait_while_their_pipeline_is_unloaded(kafka, server):
    kafka.next("pipeline.passing.outputs", kafka.ask("passing", request(X=1)))
    with server.grpc_client() as client:
        client.unload_model("passing")
        key = kafka.ask("passing", request(X=2))
        kafka.flush()
        assert key not in {one.key for one in kafka.whole("pipeline.passing.outputs")}
        client.load_model("passing")

    assert kafka.next("pipeline.passing.outputs", key).outputs == [("Y", 4)]
