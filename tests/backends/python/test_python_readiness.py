"""Python models that say whether they are ready."""

import pytest
from harness import serve, wait_until
from python_scripts import run_in, write_scripted

ASKED = """
    answer = staticmethod(lambda: True)
    {}def is_ready(self):
        return self.answer()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_scripted(repository, "scripted", methods=ASKED.format(""))
    write_scripted(repository, "awaited", methods=ASKED.format("async "))
    with serve(repository) as server:
        yield server


def readiness(server, model):
    with server.grpc_client() as grpc, server.http_client() as http:
        answers = {one.is_model_ready(model) for one in (grpc, http)}
        answers |= {one.is_server_ready() for one in (grpc, http)}
    (answer,) = answers
    return answer


@pytest.mark.parametrize("model", ["scripted", "awaited"])
@pytest.mark.parametrize("answer", ["False", "'yes'", "1 / 0"])
def test_only_true_from_is_ready_makes_model_and_server_ready(server, model, answer):
    run_in(server, f"self.answer = lambda: {answer}", model)
    assert not readiness(server, model)
    assert run_in(server, f"result = pb_utils.is_model_ready({model!r})") is False
    run_in(server, "del self.answer", model)
    assert readiness(server, model)


def test_is_ready_is_asked_while_the_model_executes(server):
    code = """
        self.answer = lambda: False
        result = [pb_utils.is_model_ready("scripted")]
        del self.answer
        result += [pb_utils.is_model_ready("scripted")]
    """
    assert run_in(server, code) == [False, True]


def test_hung_is_ready_is_called_once_and_ends_readiness_but_not_serving(server):
    code = """
        import threading
        self.calls, self.gate = [], threading.Event()
        self.answer = lambda: self.calls.append(1) or self.gate.wait()
    """
    run_in(server, code)
    wait_until(lambda: not server.answers("/v2/models/scripted/ready"))
    assert run_in(server, "result = self.calls; del self.answer; self.gate.set()") == [1]
    wait_until(lambda: server.answers("/v2/models/scripted/ready"))
