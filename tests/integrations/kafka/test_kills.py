"""Every record has its results, though a worker, the server and the broker are killed."""

import contextlib
import itertools

import pytest
from brokers import PARTITIONS, ApacheKafka, MockCluster, Topics, request, topics_of
from harness import X_TO_Y, launch, wait_until, write_expression
from pipelines import write_pipelines, write_step

BATCH = 10
LEFT, RIGHT = "pipeline.left.outputs", "pipeline.right.outputs"
JOINED, BATCHES = "pipeline.both.outputs", "model.rows.outputs"
SPECS = {
    "left": f"{{steps: [{{name: double}}, {{name: rows, batch: {{size: {BATCH}}}}}], "
    "output: {steps: [double]}}",
    "right": "{steps: [{name: triple}], output: {steps: [triple]}}",
    "both": "{input: {externalInputs: [left, right], joinWindowMs: 600000, "
    "tensorMap: {left.outputs.Y: X, right.outputs.Y: Z}}, "
    "steps: [{name: add}], output: {steps: [add]}}",
}
SMALL_QUEUE = "dynamic_batching { default_queue_policy { max_queue_size: 16 } }"
needs_kafka = pytest.mark.skipif(
    not ApacheKafka.is_installed, reason="kafka-server-start.sh is not on PATH"
)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("is_mock", "count"),
    [pytest.param(True, 200, id="mock"), pytest.param(False, 1250, id="apache", marks=needs_kafka)],
)
def test_no_kill_loses_a_result(tmp_path, is_mock, count):
    models = tmp_path / "models"
    write_expression(models, "double", "2 * x", X_TO_Y + SMALL_QUEUE)
    write_expression(models, "triple", "3 * x")
    write_expression(models, "rows", "x")
    write_step(models, "add", "{'Y': X + Z}", inputs=("X", "Z"))
    sent = itertools.count(1)

    def load(server):
        """Sends `count` more pairs, and returns a worker while they are under way."""
        before = len(kafka.seen(LEFT))
        for n in itertools.islice(sent, count):
            for pipeline in ("left", "right"):
                kafka.ask(pipeline, request(X=n), b"r%d" % n, partition=n % PARTITIONS)
        wait_until(lambda: len(kafka.seen(LEFT)) > before + count // 10, seconds=200)
        return wait_until(lambda: server.workers("double"))[0]  # one may be starting

    with contextlib.ExitStack() as stack:
        broker = stack.enter_context(MockCluster() if is_mock else ApacheKafka(tmp_path))
        kafka = stack.enter_context(Topics(broker.address, tmp_path, is_mock))
        graph = write_pipelines(tmp_path / "pipelines.yaml", SPECS)
        flags = [graph, *kafka.flags(*topics_of(SPECS, ["rows"]), session_ms=3000)]

        server = stack.enter_context(launch(models, *flags))
        load(server).kill()
        load(server)
        server.process.kill()
        server = stack.enter_context(launch(models, *flags))
        load(server)
        with broker.down():
            wait_until(lambda: "Connect" in server.log())
        load(server)

        numbers = range(1, next(sent))

        def lacks(topic):
            if topic != BATCHES:
                return {b"r%d" % n for n in numbers} - {one.key for one in kafka.seen(topic)}
            return set(numbers).difference(*(one.outputs[0][1:] for one in kafka.seen(topic)))

        for topic in (LEFT, RIGHT, JOINED):
            wait_until(lambda topic=topic: not lacks(topic), seconds=300)
        # Rows that ran twice leave the last batch short, so further records fill it.
        wait_until(lambda: not lacks(BATCHES) or not kafka.ask("left", request(X=0), b"r0"), 120)

        for topic, factor in ((LEFT, 2), (RIGHT, 3), (JOINED, 5)):
            results = [one for one in kafka.whole(topic) if one.key != b"r0"]
            assert all(one.outcome == factor * int(one.key[1:]) for one in results)
            print(f"{topic}: {len(results)} results for {len(numbers)} records")
        assert not kafka.whole("errors.errors")
