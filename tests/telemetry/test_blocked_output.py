"""Output that nobody reads never holds the server up."""

import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import launch_command, serve, serving, wait_until
from python_scripts import run_in, write_scripted
from tritonclient.utils import InferenceServerException

# More than a pipe holds, and than the server keeps.
FLOOD = "for i in range(100): Logger.log_error(f'record {i} ' + 'x' * 100_000)"


@pytest.fixture
def models(tmp_path):
    return write_scripted(tmp_path / "models", "scripted").parent


@pytest.fixture
def pipe(tmp_path):
    """A named pipe, which is open for reading and is not read."""
    path = tmp_path / "pipe"
    os.mkfifo(path)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    yield path
    os.close(reader)


def launch_into(pipe, models, *flags, env=None):
    server = [sys.executable, "-m", "pyruntime.serve", f"--model-repository={models}"]
    return launch_command(["sh", "-c", 'exec "$@" >"$0" 2>&1', pipe, *server], *flags, env=env)


def test_server_answers_replaces_workers_and_stops_while_nobody_reads_its_log(pipe, models):
    with serving(launch_into(pipe, models)) as server, ThreadPoolExecutor() as client:
        try:
            client.submit(run_in, server, FLOOD).result(30)
            with pytest.raises(InferenceServerException, match="exited with status 1"):
                client.submit(run_in, server, "sys.exit('last words')").result(30)
        except TimeoutError:
            server.process.kill()
            raise
        assert run_in(server, "result = 1") == 1


def test_log_file_that_is_read_late_says_how_many_records_it_lacks(pipe, models):
    with serve(models, f"--log-file={pipe}") as server, ThreadPoolExecutor() as client:
        try:
            client.submit(run_in, server, FLOOD + "\npb_utils.is_model_ready('a')").result(30)
        except TimeoutError:
            server.process.kill()
            raise
        kept = []
        with pipe.open() as log:
            while not (gap := re.match(r"W.*\] (\d+) records", line := log.readline())):
                kept += map(int, re.findall(r"record (\d+)", line))
            run_in(server, "Logger.log_info('afterwards')")
            assert "afterwards" in log.readline()
    assert kept == list(range(100 - int(gap[1])))


def test_exit_timeout_holds_though_the_stacks_cannot_be_printed(tmp_path, pipe, models):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, threading\n"
        "if 'pyruntime.serve' in sys.orig_argv:\n"
        "    threading.Thread(target=threading.Event().wait).start()\n"
    )
    flags = "--exit-timeout-secs=1", f"--log-file={tmp_path / 'log'}"
    with launch_into(pipe, models, *flags, env={"PYTHONPATH": str(tmp_path)}) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        with pipe.open("wb", buffering=0) as filler:
            os.set_blocking(filler.fileno(), False)
            while filler.write(b"x" * 4096):
                pass
        server.process.terminate()
        assert server.process.wait(30) == 1


def test_embedded_server_answers_and_closes_while_its_log_and_traces_are_unread(pipe, models):
    program = f"""
        import logging, os, threading, numpy as np, pyruntime

        class Stuck(logging.Handler):
            def handle(self, record):
                threading.Event().wait()

        logging.getLogger().addHandler(Stuck())
        traces = ["level=TENSORS", "rate=1", "triton,file={pipe}"]
        with pyruntime.Server(
            model_repository="{models}", trace_config=traces, exit_timeout_secs=1
        ) as server:
            code = "Logger.log_error('a'); pb_utils.is_model_ready('a'); result = 'x' * 100_000"
            for _ in range(3):
                server.infer("scripted", {{"CODE": np.array([code], object)}})
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, timeout=30)
