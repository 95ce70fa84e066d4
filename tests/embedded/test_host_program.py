"""An embedded server leaves its host program undisturbed. Each test is a program of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from embedded_models import write_counter
from harness import X_TO_Y, is_running, wait_until, write_expression

PRELUDE = """
import os, sys, time
import numpy as np
import pyruntime

def x(*numbers):
    return {"X": np.float32(numbers)}

def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    repository = tmp_path_factory.mktemp("models")
    write_expression(repository, "increment", "x + 1 if x[0] >= 0 else os._exit(3)")
    write_counter(repository)
    return repository


def command(program, repository):
    source = PRELUDE + textwrap.dedent(program)
    return [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source, repository]


def run(program, repository):
    done = subprocess.run(command(program, repository), cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Exception ignored" not in done.stderr
    return done


def test_importing_the_package_imports_nothing_else_of_weight():
    program = "import sys, pyruntime; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], cwd="/", text=True).split()
    assert [one for one in loaded if one.startswith(("pyruntime.", "numpy", "asyncio"))] == []


def test_at_exit_the_server_closes_before_temporary_folders_are_removed(tmp_path):
    folder = write_expression(tmp_path, "increment", "x + 1")
    with (folder / "1/model.py").open("a") as source:
        source.write(f"    def finalize(self): os.stat({str(tmp_path / 'link')!r}); ")
        source.write(f"os.mkdir({str(folder / 'saw-it')!r})\n")
    program = """
    import tempfile
    server = pyruntime.Server(sys.argv[1]).start()
    scratch = tempfile.TemporaryDirectory()
    os.symlink(scratch.name, f"{sys.argv[1]}/link")
    """
    run(program, tmp_path)
    assert (folder / "saw-it").exists()


def test_the_programs_settings_stay_and_a_closed_server_leaves_nothing(repository):
    program = """
    import ctypes, gc, logging, resource, signal, threading, uvloop, psutil

    def settings():
        is_subreaper = ctypes.c_int()
        ctypes.CDLL(None).prctl(37, ctypes.byref(is_subreaper), 0, 0, 0)
        with open("/proc/self/status") as status:
            masks = dict(line.split(":") for line in status if line.startswith("Sig"))
        loggers = [logging.getLogger(), logging.getLogger("pyruntime")]
        return [
            [signal.getsignal(number) for number in signal.valid_signals()],
            [int(masks[name], 16) % 2**31 for name in ("SigBlk", "SigIgn", "SigCgt")],
            signal.set_wakeup_fd(-1),
            (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval()),
            [(one.level, one.handlers[:], one.propagate) for one in loggers],
            (dict(os.environ), os.getcwd(), sys.path[:], os.sched_getaffinity(0)),
            (resource.getrlimit(resource.RLIMIT_NOFILE), is_subreaper.value),
        ]

    def holdings():
        gc.collect()
        with open("/proc/self/maps") as maps:
            mapped = maps.read().count("memfd:pyruntime")
        return threading.active_count(), me.num_fds(), me.children(recursive=True), mapped

    me = psutil.Process()
    uvloop.new_event_loop().close()  # libuv keeps one pipe for good
    resource.setrlimit(resource.RLIMIT_NOFILE, (500, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    if not (child := os.fork()):
        os._exit(7)
    before, held = settings(), holdings()
    with pyruntime.Server(sys.argv[1], http_port=0, grpc_port=0, metrics_port=0) as server:
        for _ in range(100):
            result = server.infer("increment", x(*range(5000)))
        assert len(list(server.stream("counter", x(3, 5000)))) == 3
        assert settings() == before, (settings(), before)
    assert settings() == before
    try:
        wait_until(lambda: holdings() == held)
    except AssertionError:
        sys.exit(f"{holdings()} != {held}")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    """
    assert run(program, repository).stderr == ""


def test_a_program_may_ignore_its_children_and_be_interrupted(repository):
    program = """
    import signal

    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pyruntime.Server(sys.argv[1]) as server:
        try:
            for response in server.stream("counter", x(-1, 1)):
                if response["Y"] == 5:
                    os.killpg(0, signal.SIGINT)
        except KeyboardInterrupt:
            print(server.infer("increment", x(1))["Y"])
        try:
            server.infer("increment", x(-1))
        except pyruntime.Error as error:
            print(error)
    """
    answer, crash = run(program, repository).stdout.splitlines()
    assert answer == "[2.]"
    assert "exited with status 3" in crash


def test_a_forked_child_neither_uses_nor_harms_the_server(repository):
    program = """
    import gc, socket

    server = pyruntime.Server(sys.argv[1], http_port=0).start()
    kept = server.infer("increment", x(*[1] * 100_000))["Y"]
    unread = server.stream("counter", x(50, 5000))
    next(unread)
    own_socket = socket.socket()
    socket.setdefaulttimeout(30)
    if not (child := os.fork()):
        kept[:] = 0
        try:
            server.infer("increment", x(1))
        except pyruntime.UnavailableError as error:
            print(error)
        server.close()
        del server, unread
        gc.collect()
        with pyruntime.Server(sys.argv[1]) as own:
            print(own.infer("increment", x(4))["Y"])
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    assert (kept == 2).all()
    assert os.get_blocking(own_socket.fileno())
    own_socket.close()
    assert [one["Y"].mean() for one in unread] == list(range(1, 50))

    (has_begun, begin), (is_over, end) = os.pipe(), os.pipe()
    if not os.fork():
        os.close(end)
        os.write(begin, b".")
        os.read(is_over, 1)
        os._exit(0)
    os.read(has_begun, 1)
    server.close()
    with socket.socket() as again:  # which only a listener in the child would keep from this
        again.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        again.bind(("127.0.0.1", int(server.addresses["http"].split(":")[1])))
    """
    refusal, answer = run(program, repository).stdout.splitlines()
    assert "forked" in refusal
    assert answer == "[5.]"


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_nothing_is_left_when_the_program_ends_without_closing(tmp_path, ending):
    folder = write_expression(tmp_path / "models", "increment", "x + 1", X_TO_Y)
    with (folder / "1/model.py").open("a") as source:
        source.write(f"    def finalize(self): open({str(folder / 'finalized')!r}, 'w').close()\n")
    program = """
    server = pyruntime.Server(sys.argv[1], model_control_mode="explicit", allow_model_upload=True)
    tensor = {"data_type": "TYPE_FP32", "dims": [-1]}
    config = {"input": [tensor | {"name": "X"}], "output": [tensor | {"name": "Y"}]}
    with open(f"{sys.argv[1]}/increment/1/model.py", "rb") as source:
        server.start().load("uploaded", config=config, files={"1/model.py": source.read()})
    if not (child := os.fork()):
        sys.exit()  # which must not take the upload with it
    os.waitpid(child, 0)
    print(flush=True)
    sys.stdin.read()
    """
    (temporary := Path(tmp_path, "temporary")).mkdir()
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    variables = os.environ | {"TMPDIR": str(temporary)}
    with subprocess.Popen(command(program, folder.parent), cwd="/", env=variables, **pipes) as host:
        assert host.stdout.readline(), host.stderr.read()
        family = psutil.Process(host.pid).children(recursive=True)
        assert len(family) >= 2
        assert list(temporary.iterdir())
        if ending == "kill":
            host.kill()
        assert host.communicate()[1] == b""
    wait_until(lambda: not any(map(is_running, family)) and not list(temporary.iterdir()))
    assert (folder / "finalized").exists() == (ending == "exit")
