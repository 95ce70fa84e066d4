"""Open sequences outlast a rebalance, and get their time at shutdown."""

import contextlib
import json
import signal

import pytest
from brokers import MockCluster, Topics, request, topics_of
from confluent_kafka import Consumer
from gates import Gate
from harness import launch, serve, wait_until
from pipelines import ask, request_of, write_pipelines, write_running_sum, write_step

INPUTS, OUTPUTS = "pipeline.summed.inputs", "pipeline.summed.outputs"
SPECS = {
    # Only a negative number goes to the gate, and only a positive one to the sum.
    "summed": """
        steps:
        - {name: sign}
        - {name: gate, inputs: [sign.outputs.X]}
        - {name: sum, inputs: [sign.outputs.Y], tensorMap: {sign.outputs.Y: X}}
        output: {steps: [gate, sum], stepsJoin: any}
    """,
    "sided": "{steps: [{name: sign}, {name: gate}], output: {steps: [sign]}}",
}


@pytest.fixture
def mock():
    with MockCluster() as cluster:
        yield cluster


@pytest.fixture
def kafka(mock, tmp_path):
    with Topics(mock.address, tmp_path, is_mock=True) as topics:
        yield topics


@pytest.fixture
def flags(kafka, tmp_path):
    models = tmp_path / "models"
    write_step(models, "sign", "{'X': X} if X[0] < 0 else {'Y': X}", outputs=("X", "Y"))
    Gate(models, "gate").write()
    write_running_sum(models, "sum")
    graph = write_pipelines(tmp_path / "pipelines.yaml", SPECS)
    return [models, graph, *kafka.flags(*topics_of(SPECS, ["gate"]), session_ms=3000)]


def add(kafka, sequence, x, start=False, end=False):
    marks = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return kafka.ask("summed", json.dumps(request_of(X=x) | {"parameters": marks}))


def total(kafka, key):
    return json.loads(kafka.next(OUTPUTS, key).value)["outputs"][0]["data"][0]


def rebalance(mock, kafka):
    """Another member takes some partitions, and leaves without having committed."""
    topic = kafka.full_name(INPUTS)
    config = {"bootstrap.servers": mock.address, "group.id": f"servers.{topic}"}
    config |= {"enable.auto.commit": False, "session.timeout.ms": 3000}
    with contextlib.closing(Consumer(config | {"heartbeat.interval.ms": 300})) as visitor:
        visitor.subscribe([topic])
        wait_until(lambda: visitor.poll(0.05) or visitor.assignment(), seconds=60)


def test_a_partition_that_comes_back_runs_no_record_again(mock, kafka, flags):
    gate = Gate(flags[0], "gate")
    with serve(*flags):
        keys = [add(kafka, 7, 1, start=True)]
        kafka.await_commits(INPUTS)
        with gate:
            keys.append(kafka.ask("summed", request(X=-5)))
            keys += [add(kafka, 7, 10), add(kafka, 7, 100)]
            assert total(kafka, keys[-1]) == 111
            rebalance(mock, kafka)
            keys.append(add(kafka, 7, 1000, end=True))
            assert total(kafka, keys[-1]) == 1111
        kafka.await_commits(INPUTS)
        assert gate.executions() == [[-5]]
    assert sorted(one.key for one in kafka.whole(OUTPUTS)) == sorted(keys)


def test_a_start_that_is_refused_at_shutdown_is_left_for_the_next_server(kafka, flags):
    with launch(*flags, "--exit-timeout-secs=60", "--kafka-max-in-flight=2") as server:
        assert total(kafka, first := add(kafka, 7, 1, start=True)) == 1
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "for the open sequences" in server.log())
        for n in range(5):
            add(kafka, 8, 2, start=n == 0)
        assert total(kafka, last := add(kafka, 7, 10, end=True)) == 11
        assert server.process.wait(60) == 0
    assert [one.key for one in kafka.whole(OUTPUTS)] == [first, last]
    assert kafka.committed(INPUTS)[0] == 1


def test_the_time_that_sequences_leave_is_enough_to_stop_without_a_broker(mock, kafka, flags):
    with launch(*flags, "--exit-timeout-secs=12") as server:
        assert total(kafka, add(kafka, 7, 1, start=True)) == 1
        with mock.down():
            assert ask(server, "sided", X=1).status == 200
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
        assert "1 results were never sent" in server.log()
        assert "the sum is finalized" in server.log()
