"""However the server and its workers wait for one another, it shows only in their speed."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import tritonclient.grpc
from harness import (
    X_TO_Y,
    infer_inputs,
    serve,
    wait_until,
    write_chain,
    write_expression,
    write_model,
)

# Quick, until it is sent a negative number: then it computes for as long as a file exists.
MOODY = """
    import os
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def initialize(self, args):
            self.busy = os.path.join(args["model_repository"], "busy")

        def execute(self, requests):
            x = pb_utils.get_input_tensor_by_name(requests[0], "X").as_numpy()
            if x[0] < 0:
                open(self.busy, "w").close()
                while os.path.exists(self.busy):
                    pass
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", x)])]
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_expression(root, "add", "x + 1")
    write_expression(root, "cores", "np.float32([len(os.sched_getaffinity(0))])")
    write_model(root, "moody", X_TO_Y, MOODY)
    write_chain(root, "chain", ["add", "moody", "add"])
    return root


@pytest.fixture(scope="module")
def server(models):
    with serve(models) as server:
        yield server


def answers(server, model, numbers):
    with server.grpc_client() as client:
        requests = (infer_inputs(tritonclient.grpc, {"X": np.float32([n])}) for n in numbers)
        return [client.infer(model, inputs).as_numpy("Y").item() for inputs in requests]


def test_each_of_a_few_clients_gets_its_own_answers(server):
    ranges = [range(start, start + 100) for start in (0, 1000, 2000)]
    with ThreadPoolExecutor() as threads:
        got = list(threads.map(lambda numbers: answers(server, "chain", numbers), ranges))
    assert got == [[n + 2 for n in numbers] for numbers in ranges]


def test_a_requests_time_includes_its_models(server):
    def time_outside_the_model():
        counts = server.statistics("add").inference_stats
        return counts.success.ns - counts.compute_infer.ns

    totals = []
    for n in range(40):
        answers(server, "add", [n])
        totals.append(time_outside_the_model())
    assert np.median(np.diff(totals)) >= 0


def test_a_model_never_runs_pinned(server):
    assert set(answers(server, "cores", range(100))) == {len(os.sched_getaffinity(0))}


def test_a_quick_model_that_turns_slow_holds_up_no_other(server, models):
    busy = models / "moody" / "busy"
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(answers, server, "moody", [*range(50), -1])
        wait_until(busy.exists)
        try:
            assert answers(server, "add", [1]) == [2]
        finally:
            busy.unlink()
        assert slow.result()[-1] == -1


def test_the_server_sleeps_once_it_has_no_work(server):
    # From several clients, so that requests come close together.
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: answers(server, "add", range(100)), range(4)))
    wait_until(lambda: psutil.Process(server.process.pid).status() == psutil.STATUS_SLEEPING)
