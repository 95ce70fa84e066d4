"""A request's priority, timeout and deadline hold at each step of an ensemble."""

import pytest
from gates import Gate
from harness import serve, wait_until, write_chain, write_expression
from tritonclient.utils import InferenceServerException

QUEUE = """
dynamic_batching {
  priority_levels: 2
  default_priority_level: 2
  default_queue_policy { default_timeout_microseconds: 60000000 allow_timeout_override: true }
}
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_expression(repository, "first", "x")
    write_chain(repository, "inner", ["first", "gated"])
    write_chain(repository, "outer", ["inner"])
    return Gate(repository, "gated").write(QUEUE)


@pytest.fixture(scope="module", params=["native", "grpcio"])
def server(request, gate):
    with serve(gate.folder.parent, f"--grpc-transport={request.param}") as running:
        yield running


def test_a_priority_holds_at_a_nested_step(server, gate):
    with gate:
        gate.start(server, [1])
        gate.enqueue(server, [2], "outer")
        gate.enqueue(server, [3], "outer", priority=1)
    assert gate.executions() == [[1], [3], [2]]


@pytest.mark.parametrize(
    ("limit", "status"),
    [({"timeout": 50_000}, "UNAVAILABLE"), ({"client_timeout": 0.2}, "DEADLINE_EXCEEDED")],
)
def test_a_step_whose_time_is_up_never_runs(server, gate, limit, status):
    with gate:
        gate.start(server, [1])
        with pytest.raises(InferenceServerException, match=status):
            server.infer("outer", [2], **limit)
        wait_until(lambda: gate.waiting(server) == 0)
    server.infer("outer", [3])
    assert gate.executions() == [[1], [3]]
