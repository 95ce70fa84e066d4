"""Sequences that are open when the server is told to stop."""

import json

import pytest
from harness import is_running, launch, wait_until, write_chain, write_expression
from manifest_writing import pipeline, write_manifests
from sequence_models import BATCHED, PATIENT, flags, step, stream, write_digits
from tritonclient.utils import InferenceServerException
from wire import fetch


def over_http(server, sequence, x, path="/v2/models/digits/infer", **which):
    tensor = {"name": "X", "datatype": "FP32", "shape": [1, 1], "data": [x]}
    body = {"inputs": [tensor], "parameters": flags(sequence, **which)}
    return fetch(server.http, path, json.dumps(body).encode())


@pytest.mark.parametrize("transport", ["native", "grpcio"])
def test_open_sequences_finish_and_no_other_begins(tmp_path, transport):
    models = tmp_path / "models"
    write_digits(models, "digits", PATIENT, extra="instance_group { count: 2 }")
    write_expression(models, "same", "x", BATCHED)
    write_chain(models, "chain", ["same", "digits"], BATCHED)
    manifests = write_manifests(tmp_path / "graph.yaml", pipeline("piped", "digits"))
    options = (f"--graph={manifests}", f"--grpc-transport={transport}", "--exit-timeout-secs=600")
    with launch(models, *options) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        called = {1: "digits", 2: "chain", 3: "piped"}
        with stream(server) as streamed:
            for sequence, model in called.items():
                step(server, model, sequence, sequence, start=True)
            assert over_http(server, 4, 4, start=True).y() == [4]
            streamed.send("chain", 5, 5, start=True)
            assert streamed.take(1) == [5]

            server.process.terminate()
            wait_until(lambda: not server.answers("/v2/health/ready"))
            assert over_http(server, 6, 6, start=True).status == 503
            with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*stopping"):
                step(server, "chain", 6, 6, start=True)
            assert server.infer("same", [[1]])["Y"] == [[1]]

            for sequence, model in called.items():
                assert step(server, model, sequence, 7, end=True) == 10 * sequence + 7
            assert over_http(server, 4, 7, end=True).y() == [47]
            streamed.send("chain", 5, 7, end=True)
            assert streamed.take(1) == [57]
            assert server.process.wait(30) == 0


@pytest.mark.parametrize(("timeout", "signals"), [(6, 1), (600, 2)])
def test_a_sequence_that_never_ends_leaves_time_to_unload(tmp_path, timeout, signals):
    write_digits(tmp_path, "digits", PATIENT)
    with launch(tmp_path, f"--exit-timeout-secs={timeout}") as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        step(server, "digits", 1, 1, start=True)
        family = server.family()
        for _ in range(signals):
            server.process.terminate()
            wait_until(lambda: "waiting for the open sequences of 'digits'" in server.log())
        assert server.process.wait(30) == 0
        assert "ending the open sequences of 'digits'" in server.log()
        wait_until(lambda: not any(map(is_running, family)))


def test_a_refused_start_that_ends_the_last_sequence_lets_the_server_stop(tmp_path):
    write_digits(tmp_path, "digits", PATIENT)
    with launch(tmp_path, "--exit-timeout-secs=600") as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        assert over_http(server, 1, 1, start=True).y() == [1]
        server.process.terminate()
        wait_until(lambda: "waiting for the open sequences of 'digits'" in server.log())
        assert over_http(server, 1, 1, start=True).status == 503
        assert server.process.wait(30) == 0
        assert "ending the open sequences" not in server.log()


def test_a_start_refused_at_the_transcript_route_lets_the_server_stop(tmp_path):
    write_digits(tmp_path, "digits", PATIENT)
    write_chain(tmp_path, "chain", ["digits"], BATCHED)
    with launch(tmp_path, "--exit-timeout-secs=600") as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        assert over_http(server, 1, 1, "/v2/models/chain/infer", start=True).y() == [1]
        server.process.terminate()
        wait_until(lambda: "waiting for the open sequences" in server.log())
        assert over_http(server, 1, 1, "/v2/trace/models/chain/infer", start=True).status == 503
        assert server.process.wait(30) == 0
