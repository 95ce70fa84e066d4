"""The topics that a server makes, the size of their records, and where a new group starts."""

import pytest
from brokers import cluster, request, topics_of
from harness import serve
from pipelines import write_pipelines, write_step

INPUTS, OUTPUTS = "pipeline.line.inputs", "pipeline.line.outputs"
SPEC = "{steps: [{name: step}, {name: side}], output: {steps: [step]}}"


@pytest.fixture
def kafka(tmp_path):
    with cluster(tmp_path) as topics:
        yield topics


@pytest.fixture
def line(tmp_path):
    write_step(tmp_path / "models", "step", "{'Y': [1] * int(X[0])}")
    write_step(tmp_path / "models", "side", "{'Y': X}")
    return tmp_path / "models", write_pipelines(tmp_path / "line.yaml", {"line": SPEC})


@pytest.mark.parametrize("steps", ["false", "true"])
def test_the_server_makes_its_topics_and_they_take_results_of_megabytes(kafka, line, steps):
    with serve(*line, *kafka.flags(), f"--kafka-steps={steps}"):
        for topic in (INPUTS, OUTPUTS, "model.side.outputs", "errors.errors"):
            kafka.await_topic(topic)
        result = kafka.next(OUTPUTS, kafka.ask("line", request(X=750_000)))
    assert len(result.response.raw_output_contents[0]) == 3_000_000


@pytest.mark.parametrize(
    ("was_served", "setting", "answers_old"),
    [
        (True, "", False),
        (True, "auto.offset.reset=earliest", True),
        (False, "auto.offset.reset=latest", False),
    ],
)
def test_a_new_group_skips_what_another_has_served_and_nothing_later(
    kafka, line, was_served, setting, answers_old
):
    flags = kafka.flags(*topics_of(["line"], ["side"]), session_ms=3000, more=setting)
    old = kafka.ask("line", request(X=1))
    if was_served:
        kafka.send(OUTPUTS, b"", b"an earlier result")
    kafka.flush()
    with serve(*line, *flags):
        kafka.await_commits(INPUTS)
    meanwhile = kafka.ask("line", request(X=1), partition=1)
    kafka.flush()
    with serve(*line, *flags):
        kafka.next(OUTPUTS, meanwhile)
    assert (old in {one.key for one in kafka.whole(OUTPUTS)}) == answers_old


def test_latest_holds_for_the_partitions_that_a_group_has_never_committed(kafka, line):
    flags = kafka.flags(*topics_of(["line"], ["side"]), more="auto.offset.reset=latest")
    kafka.ask("line", request(X=1), partition=1)
    unread = kafka.ask("line", request(X=1), partition=0)
    kafka.flush()
    kafka.commit(INPUTS, partition=0, offset=0)
    with serve(*line, *flags):
        kafka.await_commits(INPUTS)
        later = kafka.ask("line", request(X=1), partition=1)
        kafka.await_commits(INPUTS)
    assert [one.key for one in kafka.whole(OUTPUTS)] == [unread, later]
