"""A config's scheduling reaches the core. The rules themselves are tested in tests/native."""

import pytest
from gates import Gate
from harness import X_TO_Y, serve, wait_until, write_chain
from tritonclient.utils import InferenceServerException

CONFIGS = {
    "single": "max_batch_size: 8",
    "batched": "max_batch_size: 4 dynamic_batching {}",
    "preferred": "max_batch_size: 8 dynamic_batching { preferred_batch_size: [2] }",
    "patient": """max_batch_size: 3
        dynamic_batching { max_queue_delay_microseconds: 3600000000 }""",
    "brief": "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 500 }",
    "ranked": """max_batch_size: 1
        dynamic_batching {
          priority_levels: 3
          default_priority_level: 2
          priority_queue_policy { key: 3 value { max_queue_size: 1 } }
          default_queue_policy {
            default_timeout_microseconds: 3600000000
            allow_timeout_override: true
          }
        }""",
    "three": "instance_group [{ count: 2 }, { count: 1 kind: KIND_CPU }]",
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, config in CONFIGS.items():
        Gate(root, name).write(config)
    write_chain(root, "around_batched", ["batched"], "max_batch_size: 4" + X_TO_Y)
    return root


@pytest.fixture(scope="module")
def server(repository):
    with serve(repository) as running:
        yield running


@pytest.mark.parametrize(
    ("name", "target", "executions"),
    [
        ("single", "single", [[0], [1], [2], [3], [4], [5]]),
        ("batched", "batched", [[0], [1, 2, 3, 4], [5]]),
        ("batched", "around_batched", [[0], [1, 2, 3, 4], [5]]),
        ("preferred", "preferred", [[0], [1, 2], [3, 4], [5]]),
    ],
)
def test_waiting_requests_are_batched_as_configured(server, repository, name, target, executions):
    with Gate(repository, name) as gate:
        futures = [gate.start(server, [[0]], target)]
        futures += [gate.enqueue(server, [[i]], target) for i in range(1, 6)]
    assert [future.result()["Y"].item() for future in futures] == list(range(6))
    assert gate.executions() == executions


def test_batch_waits_within_its_delay_until_it_is_full(server, repository):
    with Gate(repository, "patient") as gate:
        gate.enqueue(server, [[1], [1]])
        gate.start(server, [[2]])
    assert gate.executions() == [[1, 2]]
    statistics = server.statistics("patient")
    assert (statistics.inference_count, statistics.execution_count) == (3, 1)


def test_partial_batch_leaves_after_its_delay(server):
    assert server.infer("brief", [[7]])["Y"].item() == 7
    assert server.statistics("brief").inference_stats.queue.ns >= 500_000


def test_priorities_and_their_queue_policies_hold(server, repository):
    with Gate(repository, "ranked") as gate:
        gate.start(server, [[0]])
        gate.enqueue(server, [[3]], priority=3)
        gate.enqueue(server, [[2]])
        gate.enqueue(server, [[1]], priority=1)
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*maximum queue size"):
            server.infer("ranked", [[4]], priority=3)
        with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*timeout expired"):
            server.infer("ranked", [[5]], timeout=1000)
    assert gate.executions() == [[0], [1], [2], [3]]


def test_request_whose_deadline_has_passed_never_runs(server, repository):
    with Gate(repository, "single") as gate:
        gate.start(server, [[0]])
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            server.infer("single", [[1]], client_timeout=0.2)
        wait_until(lambda: gate.waiting(server) == 0)
    server.infer("single", [[2]])
    assert gate.executions() == [[0], [2]]


def test_instances_run_at_once_in_processes_of_their_own(server, repository):
    with Gate(repository, "three") as gate:
        for i in range(3):
            gate.start(server, [i])
        gate.enqueue(server, [3])
        assert len(set(gate.pids())) == 3
