"""A Python model's process is an ordinary one, and so are the processes that it starts."""

import sys
import textwrap
import venv

import numpy as np
import pytest
from config_parameters import parameter
from gates import Gate
from harness import X_TO_Y, serve, wait_until, write_chain, write_expression, write_model
from python_scripts import run_in, write_scripted

PACKAGES = "lib/python{}.{}/site-packages".format(*sys.version_info)

# The first number of its input chooses how its children start.
POOLED = """
import multiprocessing, pathlib
import joblib
import numpy as np
import triton_python_backend_utils as pb_utils
from helper import FACTOR

def scale(value):
    assert pathlib.Path(pb_utils.get_model_dir()) == pathlib.Path(__file__).parent
    return value * FACTOR

class TritonPythonModel:
    def execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        method = {methods}[int(x[0])]
        if method == "joblib":
            scaled = joblib.Parallel(2)(joblib.delayed(scale)(value) for value in x[1:])
        else:
            with multiprocessing.get_context(method).Pool(1) as pool:
                scaled = pool.map_async(scale, x[1:]).get(30)
        y = np.array([x[0], *scaled], np.float32)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])]
"""
METHODS = ["spawn", "forkserver", "joblib"]

COUNTER = """
import time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        sender = requests[0].get_response_sender()
        for i in range(int(requests[0].inputs()[0].as_numpy()[0])):
            if sender.is_cancelled():
                break
            sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("Y", np.float32([i]))]))
        sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""

TOOLS = """
import asyncio, multiprocessing
import numpy as np
import triton_python_backend_utils as pb_utils

def call(model, x):
    inputs = [pb_utils.Tensor("X", np.float32(x))]
    return pb_utils.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=[])

def values(response):
    if response.has_error():
        return [response.error().code(), response.error().message()]
    return [value for one in response.output_tensors() for value in one.as_numpy().tolist()]

def run(code):
    names = globals().copy()
    exec(code, names)
    return names.get("result")

def run_in_child(method, code):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply_async(run, [code]).get(30)
"""


def write_pooled(root, name, factor, config=""):
    folder = write_model(root, name, X_TO_Y + config, POOLED.format(methods=METHODS))
    (folder / "1/helper.py").write_text(f"FACTOR = {factor}")
    return folder


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, outside = map(tmp_path_factory.mktemp, ("models", "environments"))
    (write_scripted(root, "scripted") / "1/tools.py").write_text(TOOLS)
    write_expression(root, "add", "x + 1")
    Gate(root, "gated").write()
    write_model(root, "counter", X_TO_Y + "model_transaction_policy { decoupled: true }", COUNTER)
    write_pooled(root, "twice", 2)
    write_pooled(root, "thrice", 3)
    write_chain(root, "fused", ["twice", "thrice"])
    venv.create(outside / "venv", symlinks=True)
    for name in ("venv", "bare"):
        (outside / name / PACKAGES).mkdir(parents=True, exist_ok=True)
        (outside / name / PACKAGES / "only_here.py").write_text("FACTOR = 5")
        folder = write_pooled(root, name, 0, parameter("EXECUTION_ENV_PATH", outside / name))
        (folder / "1/helper.py").write_text("from only_here import FACTOR")
    return root


@pytest.fixture(scope="module")
def server(root):
    with serve(root, "--fuse-steps=fused", env={"PYTHONDONTWRITEBYTECODE": ""}) as running:
        wait_until(lambda: "fused the steps" in running.log())
        yield running
    assert not list(root.rglob("__pycache__"))


def run_in_child(server, method, code):
    return run_in(
        server, f"import tools; result = tools.run_in_child({method!r}, {textwrap.dedent(code)!r})"
    )


@pytest.mark.parametrize(
    ("model", "factor", "method"),
    [
        *(("twice", 2, method) for method in METHODS),
        *(("fused", 6, method) for method in METHODS),
        ("venv", 5, "spawn"),
        ("venv", 5, "joblib"),
        ("bare", 5, "forkserver"),
    ],
)
def test_children_run_the_models_own_functions(server, model, factor, method):
    y = server.infer(model, [METHODS.index(method), 1, 2], client_timeout=60)["Y"]
    np.testing.assert_array_equal(y[1:], [factor, 2 * factor])


def test_command_line_and_main_module_are_empty(server):
    code = """
        import argparse, __main__
        parser = argparse.ArgumentParser()
        parser.add_argument("--k", default=5)
        names = [name for name in vars(__main__) if not name.startswith("__")]
        result = [parser.parse_args().k, names, __main__.__spec__, sys.stdin.read()]
    """
    assert run_in(server, code) == [5, [], None, ""]


def test_programs_inherit_only_the_standard_streams_and_no_changed_signal(server):
    code = """
        fds = [fd for fd in range(1000) if os.path.exists(f"/proc/self/fd/{fd}")]
        endings = [os.system(f"kill -{name} $$") for name in ("HUP", "INT", "TERM")]
        result = [sorted(filter(os.get_inheritable, fds)), endings]
    """
    assert run_in(server, code) == [[0, 1, 2], [1, 2, 15]]


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(3)", 3), ("1 / 0", 1), ("pass", 0)])
def test_forked_child_that_leaves_execute_has_pythons_exit_status(server, ending, status):
    code = f"""
        if child := os.fork():
            result = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        else:
            {ending}
    """
    assert run_in(server, code) == status


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_calls_other_models(server, method):
    code = """
        async def gather():
            calls = [call("add", [i]).async_exec() for i in range(3)]
            stream = await call("counter", [2]).async_exec(decoupled=True)
            return [values(one) for one in [*await asyncio.gather(*calls), *stream]]

        endless = call("counter", [1e9]).exec(decoupled=True)
        next(endless)
        endless.cancel()
        result = {
            "small": values(call("add", [1, 2]).exec()),
            "large": sum(values(call("add", np.ones(500_000)).exec())),
            "stream": [values(one) for one in call("counter", [3]).exec(decoupled=True)],
            "awaited": asyncio.run(gather()),
            "absent": values(call("absent", [1]).exec())[0] == pb_utils.TritonError.NOT_FOUND,
            "cancelled": values(list(endless)[-1])[0] == pb_utils.TritonError.CANCELLED,
        }
    """
    assert run_in_child(server, method, code) == {
        "small": [2, 3],
        "large": 1_000_000,
        "stream": [[0], [1], [2], []],
        "awaited": [[1], [2], [3], [0], [1], []],
        "absent": True,
        "cancelled": True,
    }


def test_childs_call_to_its_own_waiting_parent_fails_at_once(server):
    code = """
        inputs = [pb_utils.Tensor("CODE", np.array([b""], object))]
        own = pb_utils.InferenceRequest("", 0, inputs, [], "scripted")
        result = own.exec().error().message()
    """
    assert "would never end" in run_in_child(server, "fork", code)


def test_call_of_a_child_that_dies_is_cancelled(server, root):
    code = """
        import tools
        if not (result := os.fork()):
            tools.call("gated", [2]).exec()
            os._exit(0)
    """
    with Gate(root, "gated") as gate:
        gate.start(server, [1])
        child = run_in(server, code)
        wait_until(lambda: gate.waiting(server) == 1)
        run_in(server, f"os.kill({child}, 9); os.waitpid({child}, 0)")
        wait_until(lambda: gate.waiting(server) == 0)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_child_logs_counts_and_asks_as_its_parent_does(server, method):
    code = f"""
        pb_utils.Logger.log_warn("from a {method} child")
        pb_utils.Logger.log_verbose("not shown")
        family = pb_utils.MetricFamily("of_{method}", "", pb_utils.MetricFamily.COUNTER)
        metric = family.Metric(labels={{"a": "b"}})
        metric.increment(2)
        result = [metric.value(), pb_utils.is_model_ready("add")]
        try:
            pb_utils.load_model("add")
        except pb_utils.TritonModelException as error:
            result.append("Failed to load" in str(error))
    """
    assert run_in_child(server, method, code) == [2, True, True]
    assert server.metric(f"of_{method}", a="b") == 2
    assert f"[scripted_0] from a {method} child" in server.log()
    assert "not shown" not in server.log()


def test_worker_does_nothing_for_a_process_that_lacks_its_secret(server):
    code = """
        import subprocess
        name, secret = os.environ["PYRUNTIME_WORKER"].split(":")
        program = "from pyruntime.backends.python import pb_utils; pb_utils.is_model_ready('add')"
        result = [
            subprocess.call(
                [sys.executable, "-c", program],
                env=os.environ | {"PYRUNTIME_WORKER": f"{name}:{given}"},
            )
            for given in (secret, "0" * len(secret))
        ]
    """
    assert run_in(server, code) == [0, 1]
