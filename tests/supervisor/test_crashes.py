"""A worker that dies fails only what it had claimed, and is replaced."""

import os
import signal

import numpy as np
import psutil
import pytest
from gates import Gate
from harness import (
    X_TO_Y,
    is_running,
    launch,
    serve,
    wait_until,
    write_chain,
    write_expression,
    write_model,
)
from python_scripts import run_in, write_scripted
from tritonclient.utils import InferenceServerException


@pytest.fixture
def gate(tmp_path):
    write_expression(tmp_path, "add", "x + 1")
    write_chain(tmp_path, "chain", ["add", "fragile", "add"])
    return Gate(tmp_path, "fragile").write()


@pytest.fixture
def server(tmp_path, gate):
    with serve(tmp_path) as running:
        yield running


@pytest.mark.parametrize(("fatal", "cause"), [(-1, "exited with status 3"), (-2, "signal 11")])
def test_waiting_requests_outlive_the_worker(server, gate, fatal, cause):
    large = np.arange(1, 100_000)
    with gate:
        claimed = gate.start(server, [fatal - 1] * 100_000, "chain")
        waiting = [gate.enqueue(server, large, "chain"), gate.enqueue(server, [5])]
        assert server.infer("add", [1])["Y"].item() == 2
    with pytest.raises(InferenceServerException, match=f"INTERNAL.*'fragile'.*{cause}"):
        claimed.result()
    np.testing.assert_array_equal(waiting[0].result()["Y"], large + 2)
    assert waiting[1].result()["Y"].item() == 5
    assert server.metric("pyruntime_worker_restarts", model="fragile") == 1


def test_tensor_outlives_the_worker_that_made_it(server, gate):
    large = np.arange(100_000)
    with gate:
        gate.start(server, [0])
        waiting = gate.enqueue(server, large, "chain")
        (maker,) = server.workers("add")
        maker.kill()
        wait_until(lambda: server.metric("pyruntime_worker_restarts", model="add") == 1)
    np.testing.assert_array_equal(waiting.result()["Y"], large + 2)


def test_model_that_cannot_restart_says_why_until_it_can(server, gate):
    (gate.folder / "broken").touch()
    with pytest.raises(InferenceServerException, match="exited"):
        server.infer("fragile", [-1])
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*the weights are gone"):
        server.infer("chain", [1])
    for path in ("/v2/models/fragile/ready", "/v2/models/chain/ready", "/v2/health/ready"):
        assert not server.answers(path)
    assert server.answers("/v2/health/live") and server.answers("/v2/models/add/ready")

    (gate.folder / "broken").unlink()
    wait_until(lambda: server.answers("/v2/health/ready"))
    assert server.infer("chain", [1])["Y"].item() == 3


def test_workers_restart_even_if_their_fork_server_has_died(server):
    family = server.family()
    for process in family:
        process.kill()
    wait_until(lambda: not any(map(is_running, family)))
    assert server.infer("chain", [1])["Y"].item() == 3


def test_fork_server_started_during_a_handoff_does_not_pin_its_workers(server):
    usable = os.sched_getaffinity(0)
    os.sched_setaffinity(server.process.pid, {min(usable)})  # as a worker does, for a moment
    for process in sorted(server.family(), key=psutil.Process.create_time):  # the fork server first
        process.kill()
        wait_until(lambda process=process: not is_running(process))
    assert server.infer("chain", [1])["Y"].item() == 3
    assert all(set(process.cpu_affinity()) == usable for process in server.family())


def test_models_child_neither_hides_its_death_nor_outlives_it(tmp_path):
    source = """
        import os, time
        class TritonPythonModel:
            def initialize(self, args):
                if os.fork() == 0:
                    time.sleep(600)
            def execute(self, requests):
                os._exit(1)
    """
    write_model(tmp_path, "parent", X_TO_Y, source)
    with serve(tmp_path) as server:
        (child,) = (one for one in server.family() if one.ppid() != server.process.pid)
        with pytest.raises(InferenceServerException, match="exited with status 1"):
            server.infer("parent", [0])
        wait_until(lambda: not psutil.pid_exists(child.pid))


def test_worker_that_exits_does_not_wait_for_its_models_threads(tmp_path):
    write_scripted(tmp_path, "scripted")
    code = "import threading; threading.Thread(target=time.sleep, args=[600]).start(); sys.exit(4)"
    with serve(tmp_path) as server, pytest.raises(InferenceServerException, match="status 4"):
        run_in(server, code)


def test_worker_that_dies_again_and_again_while_loading_serves_at_last(tmp_path):
    initialize = """
        def initialize(self, args):
            if os.path.exists(args["model_repository"] + "/cursed"):
                with open(args["model_repository"] + "/deaths", "a") as record:
                    record.write(".")
                os.kill(os.getpid(), 11)
    """
    deaths = write_scripted(tmp_path, "scripted", methods=initialize) / "deaths"
    with serve(tmp_path) as server:
        deaths.touch()
        deaths.with_name("cursed").touch()
        server.workers("scripted")[0].kill()
        wait_until(lambda: len(deaths.read_text()) >= 3)
        cause = r"UNAVAILABLE.*'scripted'.*signal 11.*while loading"
        with pytest.raises(InferenceServerException, match=cause):
            run_in(server, "")
        assert server.answers("/v2/health/live") and not server.answers("/v2/health/ready")
        deaths.with_name("cursed").unlink()
        wait_until(lambda: server.answers("/v2/health/ready"))
        assert run_in(server, "result = 1") == 1


def test_nothing_outlives_a_killed_server(tmp_path, gate):
    with launch(tmp_path) as server, gate:
        wait_until(lambda: server.answers("/v2/health/ready"))
        gate.start(server, [0])
        family = server.family()
        server.process.kill()
        wait_until(lambda: not any(map(is_running, family)))


def test_stop_signal_to_every_process_still_drains(tmp_path, gate):
    with launch(tmp_path) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        with gate:
            futures = [gate.start(server, [1], "chain"), gate.enqueue(server, [2], "chain")]
            for pid in [server.process.pid, *(one.pid for one in server.family())]:
                os.kill(pid, signal.SIGTERM)
        assert [future.result()["Y"].item() for future in futures] == [3, 4]
        assert server.process.wait(30) == 0
