"""A record that waits in a batch or a join stays uncommitted, and does not hold up the others."""

import pytest
from brokers import cluster, request, topics_of
from gates import Gate
from harness import launch, serve, wait_until
from pipelines import ask, write_pipelines, write_step

WINDOW, BATCH = 4, 10
SPECS = {
    "batching": f"{{steps: [{{name: double}}, {{name: total, batch: {{size: {BATCH}}}}}], "
    "output: {steps: [double]}}",
    "judged": f"{{steps: [{{name: total, batch: {{size: {BATCH}}}}}, "
    "{name: gate, inputs: [total], tensorMap: {total.outputs.Y: X}}]}",
    "nested": "{steps: [{name: batching, batch: {size: 2, windowMs: 600000}}], "
    "output: {steps: [batching]}}",
    "nested-aside": "{steps: [{name: double}, {name: batching, batch: {size: 2}}], "
    "output: {steps: [double]}}",
    "verdict": "{steps: [{name: total, batch: {size: 4}}, "
    "{name: gate, inputs: [total], tensorMap: {total.outputs.Y: X}}], output: {steps: [gate]}}",
    "nested-verdict": "{steps: [{name: verdict, batch: {size: 2}}]}",
    "left": "{steps: [{name: double}], output: {steps: [double]}}",
    "right": "{steps: [{name: double}], output: {steps: [double]}}",
    "both": "{input: {externalInputs: [left, right], joinWindowMs: 600000, "
    "tensorMap: {left.outputs.Y: X, right.outputs.Y: Z}}, "
    "steps: [{name: add}], output: {steps: [add]}}",
}


@pytest.fixture
def kafka(tmp_path):
    with cluster(tmp_path) as topics:
        yield topics


@pytest.fixture
def flags(tmp_path, kafka):
    models = tmp_path / "models"
    write_step(models, "double", "{'Y': 2 * X}")
    write_step(models, "total", "{'Y': X.sum()}")
    write_step(models, "add", "{'Y': X + Z}", inputs=("X", "Z"))
    Gate(models, "gate").write()
    return [
        models,
        write_pipelines(tmp_path / "pipelines.yaml", SPECS),
        *kafka.flags(*topics_of(SPECS, ["total", "gate"]), session_ms=3000),
        f"--kafka-max-in-flight={WINDOW}",
        "--model-control-mode=explicit",
        "--load-model=*",
    ]


def totals(kafka):
    return [one.outcome for one in kafka.whole("model.total.outputs")]


def committed_by_now(kafka, pipeline):
    """Of partition 0, once a later record of another partition has been committed."""
    kafka.ask(pipeline, b"unreadable", partition=1)
    wait_until(lambda: kafka.committed(f"pipeline.{pipeline}.inputs")[1])
    return kafka.committed(f"pipeline.{pipeline}.inputs")[0]


def test_what_waits_in_a_batch_or_a_join_outlasts_a_killed_server(kafka, flags):
    numbers = range(1, BATCH)
    with launch(*flags):
        for n in numbers:
            kafka.ask("batching", request(X=n))
            kafka.ask("left", request(X=n), b"pair %d" % n)
        for name in ("batching", "left"):
            wait_until(lambda name=name: len(kafka.seen(f"pipeline.{name}.outputs")) == BATCH - 1)
        assert [committed_by_now(kafka, name) for name in ("batching", "left")] == [0, 0]

    with serve(*flags):
        kafka.ask("batching", request(X=BATCH))
        for n in numbers:
            kafka.ask("right", request(X=100), b"pair %d" % n)
        for name in ("batching", "left", "right"):
            kafka.await_commits(f"pipeline.{name}.inputs")

    assert totals(kafka) == [sum(range(BATCH + 1))]
    joined = {one.key: one.outcome for one in kafka.whole("pipeline.both.outputs")}
    assert joined == {b"pair %d" % n: 2 * n + 200 for n in numbers}


def test_records_of_one_key_fill_batches_and_those_of_a_full_one_are_committed(kafka, flags):
    inputs = "pipeline.batching.inputs"
    with serve(*flags) as server:
        for _ in range(2 * BATCH + 3):
            kafka.ask("batching", request(X=1), b"one key")
        wait_until(lambda: len(kafka.seen("pipeline.batching.outputs")) == 2 * BATCH + 3)
        wait_until(lambda: kafka.committed(inputs)[0] == 2 * BATCH)
        assert totals(kafka) == [BATCH, BATCH]

        write_step(flags[0], "total", "{'Y': X.sum() + 0}")
        with server.grpc_client() as client:
            client.load_model("total")
        kafka.await_commits(inputs)
        assert totals(kafka) == [BATCH, BATCH, 3]


def test_a_batchs_records_wait_for_what_comes_of_its_result(kafka, flags):
    gate = Gate(flags[0], "gate")
    with serve(*flags):
        with gate:
            for n in range(BATCH):
                kafka.ask("judged", request(X=n))
            wait_until(gate.executions)
            assert committed_by_now(kafka, "judged") == 0
        kafka.await_commits("pipeline.judged.inputs")


def test_a_batchs_records_wait_for_the_side_batch_of_the_pipeline_that_it_calls(kafka, flags):
    with serve(*flags):
        for n in (1, 2):
            kafka.ask("nested", request(X=n))
        wait_until(lambda: len(kafka.seen("pipeline.nested.outputs")) == 2)
        assert committed_by_now(kafka, "nested") == 0

        for n in range(3, BATCH + 1):
            kafka.ask("nested", request(X=n))
        kafka.await_commits("pipeline.nested.inputs")
        assert totals(kafka) == [sum(range(BATCH + 1))]


def test_a_record_waits_for_its_rows_though_a_client_ends_their_batch(kafka, flags):
    with serve(*flags) as server:
        kafka.next("pipeline.nested-aside.outputs", kafka.ask("nested-aside", request(X=1)))
        ask(server, "nested-aside", X=2)
        wait_until(lambda: server.statistics("double").execution_count == 3)
        assert committed_by_now(kafka, "nested-aside") == 0

        for n in range(3, BATCH + 1):
            ask(server, "nested-aside", X=n)
        kafka.await_commits("pipeline.nested-aside.inputs")


@pytest.mark.parametrize("key", [None, b"one key"])
def test_a_batchs_records_wait_for_the_larger_batch_that_it_joins(kafka, flags, key):
    gate = Gate(flags[0], "gate")
    with serve(*flags):
        with gate:
            for n in range(4):
                kafka.ask("nested-verdict", request(X=n), key)
            assert wait_until(gate.executions) == [[6]]
            assert committed_by_now(kafka, "nested-verdict") == 0
        kafka.await_commits("pipeline.nested-verdict.inputs")
