"""Models and ensembles that would wait for themselves either make progress or get an error."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import X_TO_Y, serve, signature, write_chain, write_model

DECOUPLED = X_TO_Y + "model_transaction_policy { decoupled: true }"
LONG = 100  # more responses than a sender may be ahead by

# Streams as many ones as its input says, from `execute` itself.
SOURCE = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    {define} execute(self, requests):
        sender = requests[0].get_response_sender()
        for _ in range(int(requests[0].inputs()[0].as_numpy()[0])):
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.ones(1, np.float32))]))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

CALLER = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        call = pb_utils.InferenceRequest(
            model_name="{callee}", inputs=requests[0].inputs(), requested_output_names=["Y"]
        )
        return [list(call.exec(decoupled=True))[0]]
"""

INSTANCES = 14  # far too many for a search that tries every order of them

# Answers with the depth at which its call to itself was refused.
RECURSIVE = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        depth = requests[0].inputs()[0].as_numpy() + 1
        answer = pb_utils.InferenceRequest(
            model_name="recursive", inputs=[pb_utils.Tensor("X", depth)], requested_output_names=[]
        ).exec()
        if answer.has_error() and "would never end" in answer.error().message():
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", depth)])]
        return [answer]
"""


def write_limited(models, name, steps):
    config = write_chain(models, name, steps, signature()) / "config.pbtxt"
    opening = "ensemble_scheduling {"
    config.write_text(config.read_text().replace(opening, f"{opening} max_inflight_requests: 1"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for kind, define in ("plain", "def"), ("async", "async def"):
        write_model(models, kind, DECOUPLED, SOURCE.format(define=define))
        write_model(models, f"calls_{kind}", X_TO_Y, CALLER.format(callee=kind))
        write_limited(models, f"{kind}_called_back", [kind, f"calls_{kind}"])
        write_limited(models, f"{kind}_twice", [kind, kind])
        write_chain(models, f"{kind}_inner", [kind])
        write_limited(models, f"{kind}_nested", [f"{kind}_inner", f"calls_{kind}"])
    write_limited(models, "forth", ["plain", "async"])
    write_limited(models, "back", ["async", "plain"])
    group = f"instance_group {{ count: {INSTANCES} kind: KIND_CPU }}"
    write_model(models, "recursive", X_TO_Y + group, RECURSIVE)
    with serve(models) as server:
        yield server


def streamed(server, model):
    url = f"http://{server.http}/v2/models/{model}/generate_stream"
    with urllib.request.urlopen(url, json.dumps({"X": [LONG]}).encode(), timeout=20) as reply:
        return [json.loads(line[5:])["Y"] for line in reply if line.startswith(b"data:")]


@pytest.mark.parametrize("kind", ["plain", "async"])
@pytest.mark.parametrize("shape", ["called_back", "twice", "nested"])
def test_a_full_step_that_needs_the_model_streaming_into_it_does_not_hang(server, kind, shape):
    assert streamed(server, f"{kind}_{shape}") == [1] * LONG


def test_ensembles_whose_full_steps_need_each_others_senders_do_not_hang(server):
    with ThreadPoolExecutor(8) as clients:
        found = list(clients.map(lambda model: streamed(server, model), ["forth", "back"] * 4))
    assert found == [[1] * LONG] * 8


def test_a_call_through_every_one_of_many_instances_is_refused_at_the_last(server):
    assert server.infer("recursive", [0], client_timeout=30)["Y"].tolist() == [INSTANCES]
