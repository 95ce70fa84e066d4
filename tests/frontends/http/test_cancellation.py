"""A client that leaves takes its request's steps with it, however deep they are."""

import json

import pytest
from gates import Gate
from harness import X_TO_Y, serve, wait_until, write_chain, write_model
from wire import Http, post, post_infer

# Works until its request is cancelled.
PATIENT = """
import pathlib, time
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        self.state = pathlib.Path(args["model_repository"], "state")

    def execute(self, requests):
        self.state.write_text("working")
        while not requests[0].is_cancelled():
            time.sleep(0.002)
        self.state.write_text("cancelled")
        error = pb_utils.TritonError("stopped", pb_utils.TritonError.CANCELLED)
        return [pb_utils.InferenceResponse(error=error)]
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("cancellation")
    Gate(root, "first").write()
    Gate(root, "second").write()
    write_model(root, "patient", X_TO_Y, PATIENT)
    write_chain(root, "both", ["first", "second"])
    write_chain(root, "nested", ["both"])
    write_chain(root, "inner", ["first", "patient"])
    write_chain(root, "outer", ["inner", "second"])
    return root


@pytest.fixture(scope="module")
def server(models):
    with serve(models) as running:
        yield running


def post_generate(route):
    return lambda model, x: post(f"/v2/models/{model}/{route}", json.dumps({"X": x}).encode())


@pytest.fixture(
    params=[post_infer, post_generate("generate"), post_generate("generate_stream")],
    ids=["infer", "generate", "generate_stream"],
)
def call(request):
    return request.param


@pytest.mark.parametrize("model", ["both", "nested"])
def test_a_step_that_waits_never_runs(server, models, call, model):
    with Gate(models, "second") as second:
        second.start(server, [1])
        with Http(server.http) as leaver:
            leaver.send(call(model, [2]))
            wait_until(lambda: second.waiting(server) == 1)
        wait_until(lambda: second.waiting(server) == 0)
    server.infer("second", [3])
    assert second.executions() == [[1], [3]]


@pytest.mark.parametrize("model", ["both", "nested"])
def test_no_step_follows_the_one_that_is_running(server, models, call, model):
    with Gate(models, "second") as second:
        pass
    with Gate(models, "first") as first, Http(server.http) as leaver:
        leaver.send(call(model, [2]))
        wait_until(first.executions)
        leaver.leave()
    server.infer("both", [3])
    assert second.executions() == [[3]]


@pytest.mark.parametrize("model", ["patient", "outer"])
def test_a_running_model_learns_of_it(server, models, call, model):
    state = models / "patient" / "state"
    state.write_text("")
    with Http(server.http) as leaver:
        leaver.send(call(model, [1]))
        wait_until(lambda: state.read_text() == "working")
    wait_until(lambda: state.read_text() == "cancelled")
