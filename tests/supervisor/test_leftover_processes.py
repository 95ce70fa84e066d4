"""No worker outstays its model, and no ended process stays as a zombie."""

import psutil
import pytest
from harness import is_running, serve, wait_until
from python_scripts import run_in, write_scripted

FINALIZE = """
    def finalize(self):
        Logger.log_info("finalized")
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_scripted(root, "scripted")
    write_scripted(root, "threaded", methods=FINALIZE)
    write_scripted(root, "endless", methods="def finalize(self): time.sleep(600)")
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'pyruntime.serve' in sys.orig_argv:\n"
        "    from pyruntime.supervisor import worker\n"
        "    worker._LEAST_TIME_TO_UNLOAD_S = 0\n"
    )
    flags = "--model-control-mode=explicit", "--load-model=scripted", "--exit-timeout-secs=8"
    with serve(root, *flags, env={"PYTHONPATH": str(site)}) as running:
        yield running


def test_unloaded_workers_that_do_not_exit_are_killed(server):
    with server.grpc_client() as client:
        client.load_model("threaded")
        client.load_model("endless")
        code = "import threading; threading.Thread(target=time.sleep, args=[600]).start()"
        run_in(server, code, "threaded")
        workers = server.workers("threaded") + server.workers("endless")
        client.unload_model("threaded")
        client.unload_model("endless")
    wait_until(lambda: not any(map(is_running, workers)))
    wait_until(lambda: "'endless_0', because it did not unload" in server.log())
    assert "finalized" in server.log()
    assert "'threaded_0', because it has unloaded its model, but did not exit" in server.log()


@pytest.mark.parametrize("own_session", [False, True])
def test_orphans_of_a_living_worker_are_reaped(server, own_session):
    code = f"""
        import subprocess
        script = "for i in 1 2 3 4 5; do sleep 0.2 & echo $!; done"
        result = subprocess.check_output(script, shell=True, start_new_session={own_session})
        result = list(map(int, result.split()))
    """
    orphans = run_in(server, code)
    wait_until(lambda: not any(map(psutil.pid_exists, orphans)), seconds=10)
