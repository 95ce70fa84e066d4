"""Flags, start-up and shutdown."""

import re
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
from gates import Gate
from harness import (
    X_TO_Y,
    is_running,
    launch,
    refusal,
    serve,
    wait_until,
    write_chain,
    write_expression,
    write_model,
)
from tritonclient.utils import InferenceServerException
from wire import Http, fetch, is_refused, post_infer

# Loads only while the file `hold` is absent from its folder, and dies at any request.
HELD = """
import os, pathlib, time

class TritonPythonModel:
    def initialize(self, args):
        self.folder = pathlib.Path(args["model_repository"])
        (self.folder / "loading").touch()
        while (self.folder / "hold").exists():
            time.sleep(0.002)

    def execute(self, requests):
        os._exit(1)

    def finalize(self):
        (self.folder / "finalized").touch()
"""


def test_the_start_up_table_lists_models_and_says_how_to_open_endpoints(server):
    assert re.search(r"versioned +1, 2 +READY", server.log())
    assert re.search(rf"grpc +{server.grpc} .*--grpc-address=0\.0\.0\.0", server.log())


def test_grpcio_is_loaded_only_for_its_transport(native_server, grpcio_server):
    def has_grpcio(server):
        return "cygrpc" in Path(f"/proc/{server.process.pid}/maps").read_text()

    assert not has_grpcio(native_server)
    assert has_grpcio(grpcio_server)


def test_a_missing_repository_is_one_message(tmp_path):
    log = refusal(tmp_path / "absent")
    assert str(tmp_path / "absent") in log.splitlines()[-1]
    assert "Traceback" not in log


@pytest.mark.parametrize("endpoint", ["http", "grpc", "metrics"])
def test_a_taken_port_is_refused_before_any_model_loads(tmp_path, endpoint):
    folder = write_model(tmp_path, "held", X_TO_Y, HELD)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        (line,) = refusal(tmp_path, f"--{endpoint}-port={port}").splitlines()
    assert f"127.0.0.1:{port}" in line
    assert f"--{endpoint}-port" in line
    assert not (folder / "loading").exists()


def test_a_shared_port_taken_during_loading_is_refused_too(tmp_path):
    folder = write_model(tmp_path, "held", X_TO_Y, HELD)
    (folder / "hold").touch()
    with launch(tmp_path, "--reuse-grpc-port=true") as server:
        wait_until((folder / "loading").exists)
        with socket.create_server(("127.0.0.1", int(server.grpc.split(":")[1]))):
            (folder / "hold").unlink()
            assert server.process.wait(30) == 1
        assert "--grpc-port" in server.log().splitlines()[-1]


def test_a_failed_model_stops_the_server_and_leaves_no_process(tmp_path):
    held = write_model(tmp_path, "held", X_TO_Y, HELD)
    (held / "hold").touch()
    # Had it failed sooner, a slow start would give up on the other model's load.
    waits = f"import os, time\nwhile os.path.exists('{held}/hold'): time.sleep(0.002)\n"
    write_model(tmp_path, "broken", X_TO_Y, waits + "raise ValueError('no weights')")
    with launch(tmp_path) as server:
        wait_until((held / "loading").exists)
        family = server.family()
        (held / "hold").unlink()
        assert server.process.wait(30) == 1
        assert server.log().count("failed to load 'broken'") == 1
        assert "no weights" in server.log()
    assert (held / "finalized").exists()
    wait_until(lambda: not any(map(is_running, family)))


def test_the_other_models_are_served_when_errors_are_allowed(tmp_path):
    write_expression(tmp_path, "good", "x + 1")
    write_model(tmp_path, "broken", X_TO_Y, r"raise ValueError('no\x1b[2J weights')")
    with serve(tmp_path, "--exit-on-error=false") as server:
        assert server.infer("good", [1])["Y"] == [2]
        assert fetch(server.http, "/v2/health/ready").status == 400
        broken, good = fetch(server.http, "/v2/repository/index", b"").json()
        assert (broken["state"], good["state"]) == ("UNAVAILABLE", "READY")
        assert "weights" in broken["reason"]
        assert fetch(server.http, "/v2/repository/index", b'{"ready": true}').json() == [good]
        assert re.search("broken +- +UNAVAILABLE", server.log())
        assert r"no\x1b[2J weights" in server.log()


def test_readiness_is_false_while_a_worker_is_down(tmp_path):
    hold = write_model(tmp_path, "held", X_TO_Y, HELD) / "hold"
    write_chain(tmp_path, "chain", ["held"])
    with serve(tmp_path) as server:
        hold.touch()
        with pytest.raises(InferenceServerException):
            server.infer("held", [1])
        assert server.answers("/v2/health/live")
        assert not server.answers("/v2/health/ready")
        assert not server.answers("/v2/models/chain/ready")
        assert fetch(server.http, "/v2/repository/index", b'{"ready": true}').json() == []
        hold.unlink()
        wait_until(lambda: server.answers("/v2/health/ready"))
        assert server.metric("pyruntime_worker_restarts", model="held") == 1


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_while_loading_a_signal_stops_cleanly(tmp_path, number):
    folder = write_model(tmp_path, "held", X_TO_Y, HELD)
    (folder / "hold").touch()
    with launch(tmp_path) as server:
        wait_until((folder / "loading").exists)
        family = server.family()
        server.process.send_signal(number)
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log()
    wait_until(lambda: not any(map(is_running, family)))


@pytest.mark.parametrize("transport", ["native", "grpcio"])
def test_sigterm_answers_every_admitted_request(tmp_path, transport):
    gate = Gate(tmp_path, "gated").write()
    held = write_model(tmp_path, "held", X_TO_Y, HELD)
    write_chain(tmp_path, "chain", ["gated", "gated"])
    # grpcio closes a socket that its client may still be reading, which can cut a large answer.
    large = np.arange(3_000_000 if transport == "native" else 1000, dtype=np.float32)
    with launch(tmp_path, f"--grpc-transport={transport}") as server:
        wait_until(server.has_started)
        with Http(server.http) as queued, Http(server.http) as slow, Http(server.http) as idle:
            unfinished = post_infer("gated", [3])
            slow.send(unfinished[:-5])
            with gate:
                running = gate.start(server, large, "chain")
                queued.send(post_infer("gated", [2]))
                wait_until(lambda: gate.waiting(server) == 1)
                server.process.terminate()
                wait_until(lambda: is_refused(server.http) and is_refused(server.grpc))
                assert idle.is_closed()
            np.testing.assert_array_equal(running.result()["Y"], large)
            assert queued.reply().y() == [2]
            assert slow.send(unfinished[-5:]).reply().y() == [3]
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log()
    assert (held / "finalized").exists()


@pytest.mark.parametrize(
    ("flags", "signals"),
    [
        (["--exit-timeout-secs=1"], [signal.SIGTERM]),
        (["--exit-timeout-secs=600", "--grpc-transport=grpcio"], [signal.SIGTERM, signal.SIGINT]),
    ],
)
def test_a_stuck_model_cannot_keep_the_server_up(tmp_path, flags, signals):
    with Gate(tmp_path, "gated").write() as gate, launch(tmp_path, *flags) as server:
        wait_until(server.has_started)
        stuck = gate.start(server, [1])
        family = server.family()
        for number in signals:
            server.process.send_signal(number)
        assert server.process.wait(20) == 1
        # The second is from the last resort, which a very slow machine may need.
        assert "--exit-timeout-secs" in server.log() or "Timeout (" in server.log()
        assert "starting another" not in server.log()
        assert isinstance(stuck.exception(), InferenceServerException)
        wait_until(lambda: not any(map(is_running, family)))


def test_with_an_exit_delay_new_connections_are_served_after_the_first_signal(tmp_path):
    write_expression(tmp_path, "inc", "x + 1")
    with serve(tmp_path, "--exit-delay-secs=3600") as server:
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: "serving for 3600 s more" in server.log())
        assert server.infer("inc", [1])["Y"] == [2]


def test_a_slow_model_is_reported_and_cannot_delay_a_failure(tmp_path):
    (write_model(tmp_path, "held", X_TO_Y, HELD) / "hold").touch()
    write_model(tmp_path, "broken", "max_batch_size: many")
    with launch(tmp_path) as strict, launch(tmp_path, "--exit-on-error=false") as patient:
        wait_until(lambda: re.search(r"still loading after \d+ s: held", patient.log()))
        assert strict.process.wait(30) == 1
        assert "failed to load 'broken'" in strict.log()
        assert "failed to load 'held'" not in strict.log()


def test_without_strict_readiness_a_failed_model_leaves_the_server_ready(tmp_path):
    write_model(tmp_path, "broken", "max_batch_size: many")
    with serve(tmp_path, "--exit-on-error=false", "--strict-readiness=false") as server:
        assert server.answers("/v2/health/ready")
        assert not server.answers("/v2/models/broken/ready")


@pytest.mark.parametrize(
    ("on", "absent"), [("http", "pyruntime.frontends.grpc"), ("grpc", "pyruntime.frontends.http")]
)
def test_an_endpoint_that_is_off_is_never_imported(tmp_path, on, absent):
    endpoints = ("http", "grpc", "metrics")
    flags = [f"--allow-{name}={name == on}" for name in endpoints]
    with launch(tmp_path, *flags, env={"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        wait_until(lambda: "Started " in server.log())
        assert [name for name in endpoints if not is_refused(getattr(server, name))] == [on]
        imported = " ".join(re.findall(r"^import time:.*\| +(\S+)$", server.log(), re.M))
    assert f"pyruntime.frontends.{on}" in imported
    for name in (absent, "sagemaker", "vertex_ai", "prometheus_client"):
        assert name not in imported


@pytest.mark.parametrize("transport", ["native", "grpcio"])
def test_servers_share_a_port_only_when_all_of_them_ask(tmp_path, transport):
    shared = ["--reuse-http-port=true", "--reuse-grpc-port=true", f"--grpc-transport={transport}"]
    with launch(tmp_path, *shared) as first:
        wait_until(lambda: "Started " in first.log())
        ports = [f"--{name}-port={getattr(first, name).split(':')[1]}" for name in ("http", "grpc")]
        assert "--http-port" in refusal(tmp_path, *ports)
        with launch(tmp_path, *shared, *ports) as second:
            wait_until(lambda: "Started " in second.log())
            first.process.terminate()
            assert first.process.wait(30) == 0
            assert first.answers("/v2/health/live")
            assert first.grpc_client().is_server_live()
