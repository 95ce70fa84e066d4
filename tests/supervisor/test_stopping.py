"""However the server ends, it ends soon, and leaves no process or file."""

import signal
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from config_parameters import parameter
from harness import is_running, launch, wait_until, write_expression
from manifest_writing import stored_model, write_manifests
from python_scripts import run_in, write_scripted

HOLD_THE_GIL = """
import ctypes, subprocess
subprocess.Popen(["sleep", "600"])
if not os.fork():
    time.sleep(600)
open({!r}, "w").close()
while True:
    ctypes.PyDLL(None).sleep(600)
"""


@pytest.fixture
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture
def flags(tmp_path):
    """Of a repository with an archived environment, and a model that must be staged."""
    packages = tmp_path / "env/lib/python{}.{}/site-packages".format(*sys.version_info)
    packages.mkdir(parents=True)
    with tarfile.open(tmp_path / "env.tar", "w") as archive:
        archive.add(tmp_path / "env", ".")
    config = parameter("EXECUTION_ENV_PATH", tmp_path / "env.tar")
    write_scripted(tmp_path / "models", "scripted", config)
    staged = stored_model("staged", write_expression(tmp_path, "stored", "x"))
    manifests = write_manifests(tmp_path / "staged.yaml", staged)
    return tmp_path / "models", f"--graph={manifests}", "--exit-timeout-secs=1"


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_nothing_is_left_though_a_worker_holds_the_gil(tmp_path, scratch, flags, number):
    others = scratch / "pyruntime-of-another-server"
    others.mkdir()
    with ThreadPoolExecutor() as client, launch(*flags, env={"TMPDIR": str(scratch)}) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        stuck = client.submit(run_in, server, HOLD_THE_GIL.format(str(tmp_path / "stuck")))
        wait_until((tmp_path / "stuck").exists)
        family = server.family()
        assert len(list(scratch.iterdir())) == 3
        server.process.send_signal(number)
        assert server.process.wait(30) != 0
        assert stuck.exception()
        wait_until(lambda: not any(map(is_running, family)))
    assert list(scratch.iterdir()) == [others]


def test_exit_timeout_holds_though_the_server_itself_is_stuck(tmp_path):
    """It has a thread that never ends, like one that reads from a dead file server."""
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(
        "import sys, threading\n"
        "if 'pyruntime.serve' in sys.orig_argv:\n"
        "    threading.Thread(target=threading.Event().wait).start()\n"
    )
    write_expression(tmp_path / "models", "add", "x + 1")
    env = {"PYTHONPATH": str(tmp_path / "site")}
    with launch(tmp_path / "models", "--exit-timeout-secs=1", env=env) as server:
        wait_until(lambda: server.answers("/v2/health/ready"))
        server.process.terminate()
        assert server.process.wait(30) == 1
