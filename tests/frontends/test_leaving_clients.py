"""A client that gives up at any moment harms nothing, and what it left waiting never runs."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
from gates import Gate
from harness import infer_inputs, serve, wait_until, write_chain, write_expression
from manifest_writing import pipeline, sequence, write_manifests
from tritonclient.utils import InferenceServerException

GRAPHS = {"gated": 0, "ensemble": 1, "sequence": 1, "pipeline": 0}  # and what each adds


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(root, tmp_path_factory):
    Gate(root, "gated").write()
    write_expression(root, "add", "x + 1")
    write_chain(root, "ensemble", ["add", "gated"])
    graphs = sequence("sequence", "add", "gated"), pipeline("pipeline", "gated")
    manifests = write_manifests(tmp_path_factory.mktemp("graphs") / "graphs.yaml", *graphs)
    with serve(root, f"--graph={manifests}") as running:
        yield running


def send(client, model, x, **options):
    """Returns the call, to cancel, and a list that will hold its result or its error."""
    outcome = []
    inputs = infer_inputs(tritonclient.grpc, {"X": np.asarray(x, np.float32)})
    call = client.async_infer(
        model, inputs, lambda result, error: outcome.append(error or result), **options
    )
    return call, outcome


@pytest.mark.parametrize("model", GRAPHS)
def test_cancelled_request_leaves_its_queue(server, root, model):
    with Gate(root, "gated") as gate, server.grpc_client() as client:
        gate.start(server, [1])
        call, _ = send(client, model, np.full(100_000, 5))
        wait_until(lambda: gate.waiting(server) == 1)
        call.cancel()
        wait_until(lambda: gate.waiting(server) == 0)
    assert gate.executions() == [[1]]


def test_deadlines_and_cancels_that_race_the_answer_change_no_answer(server):
    def race(seed):
        draw = random.Random(seed)
        with server.grpc_client() as client:
            for number in range(40):
                model = draw.choice(list(GRAPHS))
                x = np.full(draw.choice([1, 100_000]), 100 * seed + number)
                seconds = 10 ** draw.uniform(-3.5, -1.5)
                cancels = draw.random() < 0.5
                call, outcome = send(client, model, x, client_timeout=None if cancels else seconds)
                if cancels:
                    time.sleep(seconds)
                    call.cancel()
                (result,) = wait_until(outcome.copy)
                if isinstance(result, InferenceServerException):
                    assert result.status().endswith(("CANCELLED", "DEADLINE_EXCEEDED"))
                else:
                    np.testing.assert_array_equal(result.as_numpy("Y"), x + GRAPHS[model])

    with ThreadPoolExecutor() as clients:
        list(clients.map(race, range(4)))
    for model, amount in GRAPHS.items():
        assert server.infer(model, [7])["Y"].item() == 7 + amount
    assert server.metric("pyruntime_worker_restarts") == 0
