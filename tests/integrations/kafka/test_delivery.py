"""No record is lost, whatever happens to a server or to the broker."""

import contextlib
import signal

import pytest
from brokers import PARTITIONS, MockCluster, Topics, cluster, request, topics_of
from confluent_kafka import KafkaError
from gates import Gate
from harness import X_TO_Y, launch, serve, wait_until, write_expression, write_model
from pipelines import ask, write_pipelines, write_step

INPUTS, OUTPUTS = "pipeline.line.inputs", "pipeline.line.outputs"
TOPICS = topics_of(["line"], ["step"])
LINE = {"line": "{steps: [{name: step}], output: {steps: [step]}}"}

# Doubles. It answers as many requests as the file `allowance` says, and then waits for more.
RATIONED_MODEL = """
import pathlib, time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.folder, self.count = pathlib.Path(args["model_repository"]), 0

    def execute(self, requests):
        self.count += 1
        time.sleep(0.001)  # a quicker model is offered batches ahead, which are not "pending"
        while self.count > int((self.folder / "allowance").read_text() or 0):
            time.sleep(0.005)
        x = pb_utils.get_input_tensor_by_name(requests[0], "X").as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", 2 * x)])]
"""


@pytest.fixture
def kafka(tmp_path):
    with cluster(tmp_path) as topics:
        yield topics


@pytest.fixture
def breakable(tmp_path):
    with MockCluster() as mock, Topics(mock.address, tmp_path, is_mock=True) as topics:
        yield mock, topics


@pytest.fixture
def graph(tmp_path):
    return write_pipelines(tmp_path / "line.yaml", LINE)


def rationed(repository, count):
    allowance = write_model(repository, "step", X_TO_Y, RATIONED_MODEL) / "allowance"
    allowance.write_text(str(count))
    return allowance


def send_numbers(kafka, numbers):
    for n in numbers:
        kafka.ask("line", request(X=n), b"r%d" % n, partition=n % PARTITIONS)
    kafka.flush()


def answered(server):
    return server.statistics("step").inference_count


@pytest.mark.timeout(400)
def test_killing_one_of_two_servers_in_the_middle_of_10000_records_loses_none(
    kafka, tmp_path, graph
):
    flags = [graph, *kafka.flags(*TOPICS, session_ms=3000)]
    allowances = [rationed(tmp_path / name, 10**9) for name in ("doomed", "survivor")]
    with (
        launch(tmp_path / "doomed", *flags) as doomed,
        serve(tmp_path / "survivor", *flags) as other,
    ):
        wait_until(lambda: doomed.answers("/v2/health/ready"))

        def both_have_partitions():
            before = answered(doomed), answered(other)
            send_numbers(kafka, range(-PARTITIONS, 0))
            kafka.await_commits(INPUTS)
            return answered(doomed) > before[0] and answered(other) > before[1]

        wait_until(both_have_partitions, seconds=60)
        limit = answered(doomed) + 2500
        allowances[0].write_text(str(limit))
        send_numbers(kafka, range(10_000))
        wait_until(lambda: answered(doomed) == limit, seconds=150)
        wait_until(lambda: doomed.metric("nv_inference_pending_request_count", model="step"))
        doomed.process.kill()

        expected = {b"r%d" % n for n in range(10_000)}
        wait_until(lambda: expected <= {one.key for one in kafka.seen(OUTPUTS)}, seconds=150)
        kafka.await_commits(INPUTS)
    assert all(one.outputs == [("Y", 2 * int(one.key[1:]))] for one in kafka.seen(OUTPUTS))
    assert not kafka.whole("errors.errors")


def test_an_offset_waits_for_every_earlier_record(kafka, tmp_path):
    models = tmp_path / "models"
    gate = Gate(models, "gate").write()
    write_step(models, "step", "{'X': X} if X[0] == 2 else {'Y': X}", outputs=("X", "Y"))
    spec = """
        steps: [{name: step}, {name: gate, inputs: [step.outputs.X]}]
        output: {steps: [step.outputs.Y, gate], stepsJoin: any}
    """
    graph = write_pipelines(tmp_path / "line.yaml", {"line": spec})
    with serve(models, graph, *kafka.flags(*TOPICS)):
        with gate:
            for n in range(10):
                kafka.ask("line", request(X=n))
            wait_until(lambda: len(kafka.seen(OUTPUTS)) == 9)
            wait_until(lambda: kafka.committed(INPUTS)[0])
            wait_until(lambda: kafka.committed(INPUTS)[0] == 2)
        kafka.await_commits(INPUTS)
        assert len(kafka.whole(OUTPUTS)) == 10


@pytest.mark.parametrize("steps", ["false", "true"])
def test_sigterm_finishes_and_commits_exactly_what_was_begun(kafka, tmp_path, graph, steps):
    allowance = rationed(tmp_path / "models", 5)
    flags = [graph, *kafka.flags(*TOPICS), "--kafka-max-in-flight=10", f"--kafka-steps={steps}"]
    send_numbers(kafka, range(100))
    with launch(tmp_path / "models", *flags, "--exit-timeout-secs=120") as server:
        wait_until(lambda: len(kafka.seen(OUTPUTS)) == 5)
        wait_until(lambda: server.metric("nv_inference_pending_request_count", model="step") >= 9)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "stopping" in server.log())
        allowance.write_text("100")
        assert server.process.wait(60) == 0

    assert sum(kafka.committed(INPUTS)) == len(kafka.whole(OUTPUTS)) == 15
    assert not kafka.whole("errors.errors")


def test_a_record_outwaits_a_step_that_nobody_serves_and_an_http_request_does_not(
    kafka, tmp_path, graph
):
    (tmp_path / "none").mkdir()
    write_expression(tmp_path / "models", "step", "2 * x")
    flags = [*kafka.flags(*TOPICS, session_ms=3000), "--kafka-steps=true"]
    hasty = ["--kafka-step-timeout-secs=1", "--exit-timeout-secs=12"]
    key = kafka.ask("line", request(X=4))
    with serve(tmp_path / "none", graph, *flags, *hasty) as server:
        kafka.next("model.step.inputs", key)
        assert "--kafka-step-timeout-secs" in ask(server, "line", X=1).error
    assert kafka.committed(INPUTS) == [0] * PARTITIONS
    assert not kafka.whole(OUTPUTS)

    with serve(tmp_path / "models", graph, *flags):
        assert kafka.next(OUTPUTS, key).outputs == [("Y", 8)]


def test_a_stuck_server_gives_up_partitions_uncommitted_and_resumes_the_rest(
    kafka, tmp_path, graph
):
    allowance = rationed(tmp_path / "stuck", 0)
    rationed(tmp_path / "newcomer", 1000)
    flags = [graph, *kafka.flags(*TOPICS, session_ms=6000), "--kafka-max-in-flight=4"]
    send_numbers(kafka, range(40))
    with serve(tmp_path / "stuck", *flags) as stuck:
        wait_until(lambda: stuck.metric("nv_inference_pending_request_count", model="step") >= 3)
        with serve(tmp_path / "newcomer", *flags) as newcomer:
            wait_until(lambda: answered(newcomer) >= 20, seconds=60)
            wait_until(lambda: sorted(kafka.committed(INPUTS)) == [0, 0, 10, 10])
            allowance.write_text("1000")
            kafka.await_commits(INPUTS)
    assert {one.key for one in kafka.whole(OUTPUTS)} == {b"r%d" % n for n in range(40)}


def test_an_offset_waits_until_the_broker_takes_the_result(breakable, tmp_path, graph):
    mock, kafka = breakable
    write_expression(tmp_path / "models", "step", "2 * x")
    key = kafka.ask("line", request(X=4))
    kafka.flush()
    with contextlib.ExitStack() as stack:
        with mock.refusing_records(KafkaError.TOPIC_AUTHORIZATION_FAILED):
            server = stack.enter_context(serve(tmp_path / "models", graph, *kafka.flags(*TOPICS)))
            wait_until(lambda: "will retry" in server.log())
            assert kafka.committed(INPUTS) == [0] * PARTITIONS
        kafka.await_commits(INPUTS)
        assert kafka.next(OUTPUTS, key).outputs == [("Y", 8)]


def test_a_record_whose_headers_cannot_be_read_is_an_error(breakable, tmp_path, graph):
    mock, kafka = breakable
    write_expression(tmp_path / "models", "step", "2 * x")
    mock.send_header(kafka.full_name(INPUTS), b"\xff")
    with serve(tmp_path / "models", graph, *kafka.flags(*TOPICS)):
        assert "not UTF-8" in kafka.next("errors.errors", None).error[1]
        kafka.await_commits(INPUTS)


def test_a_server_starts_answers_and_stops_with_its_broker_down(breakable, tmp_path):
    mock, kafka = breakable
    for name in ("step", "side"):
        write_expression(tmp_path / "models", name, "2 * x")
    spec = "{steps: [{name: step}, {name: side}], output: {steps: [step]}}"
    flags = [write_pipelines(tmp_path / "line.yaml", {"line": spec}), *kafka.flags(*TOPICS)]
    outage = contextlib.ExitStack()
    outage.enter_context(mock.down())
    with outage, serve(tmp_path / "models", *flags, "--exit-timeout-secs=12") as server:
        answer = ask(server, "line", X=1)
        assert answer.outputs == [("Y", 2)]
        outage.close()

        assert kafka.next(OUTPUTS, kafka.ask("line", request(X=4))).outputs == [("Y", 8)]
        assert kafka.next("model.side.outputs", answer.request_id.encode()).outputs == [("Y", 2)]

        outage.enter_context(mock.down())
        assert ask(server, "line", X=2).outputs == [("Y", 4)]


def test_callers_are_refused_while_results_cannot_be_sent_and_none_is_dropped(breakable, tmp_path):
    mock, kafka = breakable
    for name in ("step", "side"):
        write_expression(tmp_path / "models", name, "2 * x")
    spec = "{steps: [{name: step}, {name: side}], output: {steps: [step]}}"
    graph = write_pipelines(tmp_path / "line.yaml", {"line": spec})
    flags = [graph, *kafka.flags(*topics_of(["line"], ["side"])), "--pipeline-max-backlog=5"]
    with serve(tmp_path / "models", *flags) as server:
        with mock.down():
            answers = [ask(server, "line", X=n) for n in range(8)]
        assert [one.status for one in answers] == [200] * 5 + [503] * 3
        for n, answer in enumerate(answers[:5]):
            assert kafka.next("model.side.outputs", answer.request_id.encode()).outcome == 2 * n
        wait_until(lambda: ask(server, "line", X=1).status == 200)


def test_a_request_through_topics_fails_while_the_broker_is_down(breakable, tmp_path, graph):
    mock, kafka = breakable
    write_expression(tmp_path / "models", "step", "2 * x")
    flags = [graph, *kafka.flags(*TOPICS), "--kafka-steps=true"]
    with serve(tmp_path / "models", *flags) as server:
        assert ask(server, "line", X=1).outputs == [("Y", 2)]
        with mock.down():
            assert ask(server, "line", X=1).error == "step : no Kafka broker answers"
            assert server.infer("step", [3])["Y"].tolist() == [6]
        wait_until(lambda: "Kafka answers again" in server.log())
        assert ask(server, "line", X=2).outputs == [("Y", 4)]
