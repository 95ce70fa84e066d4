"""A model that hangs keeps no client waiting, and with a timeout its worker is replaced."""

import pytest
from config_parameters import parameter
from gates import Gate
from harness import X_TO_Y, serve, wait_until, write_chain, write_expression, write_model
from tritonclient.utils import InferenceServerException
from wire import fetch

from pyruntime.config.errors import ConfigError
from pyruntime.config.read import read_config
from pyruntime.config.validation import finish_config

QUEUE_TIMEOUT = """dynamic_batching {
  default_queue_policy { default_timeout_microseconds: 600000000 allow_timeout_override: true }
}"""

# Answers once, and then never lets go of the GIL.
STALLED_STREAM = """
import ctypes
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        y = pb_utils.Tensor("Y", requests[0].inputs()[0].as_numpy())
        requests[0].get_response_sender().send(pb_utils.InferenceResponse([y]))
        while True:
            ctypes.PyDLL(None).sleep(600)
"""


def limit(seconds):
    return parameter("EXECUTION_TIMEOUT_SECONDS", seconds)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    Gate(root, "unlimited").write("max_batch_size: 1 " + QUEUE_TIMEOUT)
    Gate(root, "limited").write(limit(0.5))
    write_chain(root, "chain", ["limited"])
    write_expression(root, "idle", "x", X_TO_Y + limit(0.01))
    decoupled = "model_transaction_policy { decoupled: true }"
    write_model(root, "stalled", X_TO_Y + limit(0.5) + decoupled, STALLED_STREAM)
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve(root) as running:
        yield running


def test_deadlines_and_queue_timeouts_fire_while_a_model_hangs(server, root):
    with Gate(root, "unlimited") as gate:
        hung = gate.start(server, [[1]])
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            server.infer("unlimited", [[2]], client_timeout=0.05)
        with pytest.raises(InferenceServerException, match="timeout expired"):
            server.infer("unlimited", [[3]], timeout=1000)
    assert hung.result()["Y"].item() == 1


def test_execution_timeout_fails_the_request_and_replaces_the_worker(server, root):
    (hung,) = server.workers("limited")
    cause = r"INTERNAL.*'limited' was killed for passing EXECUTION_TIMEOUT_SECONDS \(0.5\)"
    with Gate(root, "limited"), pytest.raises(InferenceServerException, match=cause):
        server.infer("chain", [1])
    wait_until(lambda: server.answers("/v2/models/chain/ready"))
    assert hung not in server.workers("limited")
    assert server.metric("pyruntime_worker_restarts", model="idle") == 0


def test_execution_timeout_ends_a_stream_that_has_fallen_silent(server):
    # It is the last event, or the whole answer if the worker was killed before its first response.
    reply = fetch(server.http, "/v2/models/stalled/generate_stream", b'{"X": [1]}')
    assert b"EXECUTION_TIMEOUT_SECONDS" in reply.body


@pytest.mark.parametrize("seconds", ["soon", "-1", "nan", "inf", "0.001"])
def test_execution_timeout_must_be_a_number_of_seconds(tmp_path, seconds):
    folder = write_expression(tmp_path, "model", "x", 'backend: "python"' + X_TO_Y + limit(seconds))
    with pytest.raises(ConfigError, match="a number from"):
        finish_config(read_config(folder), folder)
