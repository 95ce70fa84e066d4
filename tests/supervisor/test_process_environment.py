"""The server copes with what its process is given, and with what is done to its fork server."""

import os
import resource
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from gates import Gate
from harness import is_running, launch, launch_command, serve, serving, wait_until
from python_scripts import run_in, write_scripted
from tritonclient.utils import InferenceServerException

STREAMS = "result = [os.readlink(f'/proc/self/fd/{fd}') for fd in range(3)]"


@pytest.fixture
def models(tmp_path):
    return write_scripted(tmp_path, "scripted").parent


def launch_after(shell_line, models, *flags):
    server = [sys.executable, "-m", "pyruntime.serve", f"--model-repository={models}"]
    return launch_command(["sh", "-c", f'{shell_line}; exec "$@"', "sh", *server], *flags)


def fork_server_of(server):
    (fork_server,) = set(server.family()) - set(server.workers("scripted"))
    return fork_server


def test_model_loads_after_the_fork_server_died_while_descriptors_were_short(models):
    with serve(models, "--model-control-mode=explicit") as server, server.grpc_client() as client:
        process, fork_server = psutil.Process(server.process.pid), fork_server_of(server)
        client.is_server_live()  # which connects
        fork_server.kill()
        wait_until(lambda: not is_running(fork_server))
        _, hard = process.rlimit(resource.RLIMIT_NOFILE)
        refusals = []
        # Each try has one more, so they run out at every step of a worker's start.
        for limit in range(process.num_fds() + 4, process.num_fds() + 40):
            process.rlimit(resource.RLIMIT_NOFILE, (limit, hard))
            try:
                client.load_model("scripted")
                break
            except InferenceServerException as error:
                refusals.append(error.message())
        process.rlimit(resource.RLIMIT_NOFILE, (hard, hard))
        assert refusals and all("Too many open files" in one for one in refusals), refusals
        assert run_in(server, "result = 1") == 1


def test_stopped_fork_server_is_continued(models):
    with serve(models) as server:
        fork_server_of(server).suspend()
        with pytest.raises(InferenceServerException):
            run_in(server, "os._exit(1)")
        wait_until(lambda: server.answers("/v2/health/ready"), seconds=20)
        assert "had been stopped" in server.log()


def test_numbers_of_closed_standard_streams_are_not_reused(models):
    with serving(launch_after("exec <&- >&- 2>&-", models)) as server:
        own = [os.path.realpath(f"/proc/{server.process.pid}/fd/{fd}") for fd in range(3)]
        assert own == run_in(server, "print('a'); " + STREAMS) == [os.devnull] * 3


def test_nor_are_they_by_an_embedded_server(models):
    program = f"""
        import json, numpy as np, pyruntime
        with pyruntime.Server(model_repository="{models}") as server:
            response = server.infer("scripted", {{"CODE": np.array([{STREAMS!r}], object)}})
            assert json.loads(response["RESULT"][0])[:2] == ["/dev/null"] * 2
    """
    command = ["sh", "-c", 'exec "$@" <&- >&-', "sh", sys.executable, "-c"]
    subprocess.run([*command, textwrap.dedent(program)], check=True, timeout=60)


def test_hangup_drains_however_often_it_comes(tmp_path):
    gate = Gate(tmp_path, "gated").write()
    write_scripted(tmp_path, "scripted", methods="def finalize(self): print('finalized')")
    with launch(tmp_path) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        with gate:
            futures = [gate.start(server, [1]), gate.enqueue(server, [2])]
            for pid in [server.process.pid, *(one.pid for one in server.family())]:
                os.kill(pid, signal.SIGHUP)
            wait_until(lambda: "stopping" in server.log() or server.process.poll())
            server.process.send_signal(signal.SIGHUP)  # from the shell, and from the kernel
        assert [future.result()["Y"].item() for future in futures] == [1, 2]
        assert server.process.wait(30) == 0
        assert "finalized" in server.log()


def test_hangup_stays_ignored_under_nohup(models):
    with serving(launch_after("trap '' HUP", models)) as server:
        server.process.send_signal(signal.SIGHUP)
        assert run_in(server, "import signal; result = signal.getsignal(1) == signal.SIG_IGN")
        assert "stopping" not in server.log()


@pytest.mark.parametrize("pool_gib", [16, 4], ids=["for the server", "for a worker"])
def test_limit_on_address_space_is_reported_with_the_flag_to_lower(models, pool_gib):
    with launch_after(f"ulimit -v {8 << 20}", models, f"--pool-byte-size={pool_gib << 30}") as one:
        assert one.process.wait(60) == 1
        assert "--pool-byte-size" in one.log() and "ulimit -v" in one.log()
        assert "Traceback" not in one.log()


def test_busy_worker_does_not_fault_the_same_heap_in_for_each_request(models):
    code = """
    import resource
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    buffers = [bytearray(4 << 20) for _ in range(4)]
    del buffers
    result = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    """
    with serve(models) as server:
        first, *later = (run_in(server, code) for _ in range(4))
    assert min(later) <= first // 20
