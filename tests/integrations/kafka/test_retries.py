"""A record is retried after a transient failure, and keeps its order in its key or sequence."""

import json

import pytest
from brokers import cluster, request, topics_of
from gates import Gate
from harness import serve, wait_until, write_ensemble
from pipelines import fetch, request_of, write_pipelines, write_running_sum, write_step

SPECS = {
    "narrow": "{steps: [{name: queue}], output: {steps: [queue]}}",
    "narrow-side": "{steps: [{name: double}, {name: queue}], output: {steps: [double]}}",
    "narrow-inside": "{steps: [{name: inside}], output: {steps: [inside]}}",
    "narrow-batch": "{steps: [{name: double}, {name: queue, inputs: [double], "
    "tensorMap: {double.outputs.Y: X}, batch: {size: 2, windowMs: 600000}}], "
    "output: {steps: [queue]}}",
    "line": "{steps: [{name: gate}], output: {steps: [gate]}}",
    "batched": "{steps: [{name: batcher}], output: {steps: [batcher]}}",
    "mended": "{steps: [{name: fragile}], output: {steps: [fragile]}}",
    "uneven": "{steps: [{name: sleep}], output: {steps: [sleep]}}",
    "summed": "{steps: [{name: sum}], output: {steps: [sum]}}",
}
MODELS = ("queue", "double", "inside", "gate", "batcher", "fragile", "sleep", "sum")
SLEEP = "{'Y': __import__('time').sleep(float(X[0]) / 1000) or X}"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("kafka")) as topics:
        yield topics


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory, models, kafka):
    batching = "max_batch_size: 8 dynamic_batching {}"
    Gate(models, "queue").write("dynamic_batching { default_queue_policy { max_queue_size: 1 } }")
    Gate(models, "batcher").write(batching)
    Gate(models, "gate").write()
    Gate(models, "fragile").write()
    write_step(models, "double", "{'Y': 2 * X}")
    write_ensemble(models, "inside", [("queue", {"X": "X"}, {"Y": "Y"})])
    with (write_step(models, "sleep", SLEEP) / "config.pbtxt").open("a") as config:
        config.write("\ninstance_group { count: 2 }")
    write_running_sum(models, "sum")
    flags = [
        write_pipelines(tmp_path_factory.mktemp("graphs") / "pipelines.yaml", SPECS),
        *kafka.flags(*topics_of(SPECS, MODELS), session_ms=6000),
        "--model-control-mode=explicit",
        "--load-model=*",
        "--allow-model-upload=true",
    ]
    with serve(models, *flags) as server:
        yield server


def outcomes(kafka, pipeline, keys, topic=None):
    """For each key, all that came of it, once every record is committed."""
    kafka.await_commits(f"pipeline.{pipeline}.inputs")
    seen = kafka.whole(topic or f"pipeline.{pipeline}.outputs")
    return [[one.outcome for one in seen if one.key == key] for key in keys]


def errors_of(kafka, keys):
    return [one.error for one in kafka.whole("errors.errors") if one.key in keys]


@pytest.mark.parametrize(
    ("pipeline", "topic"),
    [("narrow", None), ("narrow-side", "model.queue.outputs"), ("narrow-inside", None)],
)
def test_records_wait_for_room_in_a_full_queue(kafka, server, models, pipeline, topic):
    def refusals():
        return server.statistics("queue").inference_stats.fail.count

    before = refusals()
    with Gate(models, "queue"):
        keys = [kafka.ask(pipeline, request(X=n)) for n in range(20)]
        wait_until(lambda: refusals() >= before + 18)

    assert outcomes(kafka, pipeline, keys, topic) == [[n] for n in range(20)]
    assert not errors_of(kafka, keys)
    if topic:  # only the step that was refused is tried again
        assert outcomes(kafka, pipeline, keys) == [[2 * n] for n in range(20)]


def test_a_client_is_refused_by_a_full_queue_though_records_are_batched_too(kafka, server, models):
    def doubled():
        return server.statistics("double").execution_count

    gate, before = Gate(models, "queue"), doubled()
    call = (fetch, server, "/v2/pipelines/narrow-batch/infer", request_of(X=9))
    with gate:
        gate.start(server, [0])
        gate.enqueue(server, [0])
        first = gate.submit(*call)
        wait_until(lambda: doubled() == before + 1)
        keys = [kafka.ask("narrow-batch", request(X=n)) for n in (1, 2)]
        wait_until(lambda: doubled() == before + 3)
        for client in (first, gate.submit(*call)):
            assert "Exceeds maximum queue size" in client.result().error

    assert outcomes(kafka, "narrow-batch", keys) == [[2], [4]]


def test_records_outlast_a_killed_worker_and_one_that_cannot_start(kafka, server, models):
    gate = Gate(models, "gate")
    with gate:
        keys = [kafka.ask("line", request(X=n)) for n in range(5)]
        wait_until(gate.executions)
        (gate.folder / "broken").touch()
        server.workers("gate")[0].kill()
        wait_until(lambda: server.statistics("gate").inference_stats.fail.count >= 5)
    (gate.folder / "broken").unlink()

    assert outcomes(kafka, "line", keys) == [[n] for n in range(5)]
    assert not errors_of(kafka, keys)


def test_a_record_that_always_kills_its_worker_fails_alone(kafka, server, models):
    gate = Gate(models, "batcher")
    with gate:
        keys = [kafka.ask("batched", request(shape=(1, 1), X=0))]
        wait_until(gate.executions)
        keys += [kafka.ask("batched", request(shape=(1, 1), X=n)) for n in (1, -1, 2)]
        wait_until(lambda: gate.waiting(server) == 3)

    first, before, [fatal], after = outcomes(kafka, "batched", keys)
    assert (first, before, after) == ([0], [1], [2])
    assert "while it ran this request" in fatal


def test_records_that_wait_for_a_broken_model_go_to_its_replacement(kafka, server, models):
    gate = Gate(models, "fragile")
    (gate.folder / "broken").touch()
    server.workers("fragile")[0].kill()
    wait_until(lambda: "the weights are gone" in server.log() and not server.is_ready("fragile"))
    keys = [kafka.ask("mended", request(X=n), b"one key") for n in range(3)]
    wait_until(lambda: server.statistics("fragile").inference_stats.fail.count)

    config = {
        side: [{"name": name, "data_type": "TYPE_FP32", "dims": [-1]}]
        for side, name in (("input", "X"), ("output", "Y"))
    }
    source = (models / "double/1/model.py").read_bytes()
    with server.grpc_client() as client:
        client.load_model("fragile", config=json.dumps(config), files={"file:1/model.py": source})

    assert outcomes(kafka, "mended", keys[:1]) == [[0, 2, 4]]
    assert not errors_of(kafka, keys)


def test_records_of_one_key_keep_their_order(kafka):
    delays_ms = [300, 1, 100, 2, 3]
    for delay in delays_ms:
        kafka.ask("uneven", request(X=delay), b"ordered")
    assert outcomes(kafka, "uneven", [b"ordered"]) == [delays_ms]


def test_records_of_one_sequence_keep_their_order_whatever_their_keys(kafka):
    keys = []
    for n, size in enumerate([200_000, 1, 100_000, 1], 1):  # a large one takes longer to read
        message = request_of(X=n)
        message["inputs"][0] |= {"shape": [size], "data": [n] * size}
        marks = {"sequence_id": 7, "sequence_start": n == 1, "sequence_end": n == 4}
        keys.append(kafka.ask("summed", json.dumps(message | {"parameters": marks})))
    kafka.await_commits("pipeline.summed.inputs")

    seen = kafka.whole("pipeline.summed.outputs")
    assert [one.key for one in seen] == keys
    assert [json.loads(one.value)["outputs"][0]["data"] for one in seen] == [[1], [3], [6], [10]]
