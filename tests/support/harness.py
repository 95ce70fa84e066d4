"""Writes model repositories, and runs the real server on them."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

ROOT = Path(__file__).resolve().parent.parent.parent

X_TO_Y = """
input { name: "X" data_type: TYPE_FP32 dims: [-1] }
output { name: "Y" data_type: TYPE_FP32 dims: [-1] }
"""

X_TO_TEXT = """
input { name: "X" data_type: TYPE_FP32 dims: [-1] }
output { name: "Y" data_type: TYPE_STRING dims: [1] }
"""

# A model that answers with its inputs, under their own names.
ECHO_MODEL = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        return [pb_utils.InferenceResponse(request.inputs()) for request in requests]
"""

# A model that evaluates an expression of `x`, its input X, for its output Y.
EXPRESSION_MODEL = """
import os, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        responses = []
        for request in requests:
            x = pb_utils.get_input_tensor_by_name(request, "X").as_numpy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("Y", {})]))
        return responses
"""


def signature(inputs="X", outputs="Y", fields="dims: [-1]", datatype="FP32"):
    """A config's tensors, all alike. A string of names has one for each letter."""
    return "".join(
        f'{role} {{ name: "{name}" data_type: TYPE_{datatype} {fields} }}\n'
        for role, names in (("input", inputs), ("output", outputs))
        for name in names
    )


def write_model(repository, name, config, source=None, version=1):
    """Write a model's folder; with `source`, a Python model."""
    folder = Path(repository, name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.pbtxt").write_text(textwrap.dedent(config))
    if source is not None:
        (folder / str(version)).mkdir(exist_ok=True)
        (folder / str(version) / "model.py").write_text(textwrap.dedent(source))
    return folder


def write_expression(repository, name, expression, config=X_TO_Y, version=1):
    return write_model(repository, name, config, EXPRESSION_MODEL.format(expression), version)


def write_ensemble(repository, name, steps, config=X_TO_Y):
    """Each step is (model, input_map, output_map), and may end with a version."""

    def mapping(field, pairs):
        return " ".join(f'{field} {{ key: "{k}" value: "{v}" }}' for k, v in pairs.items())

    lines = [
        f'step {{ model_name: "{model}" model_version: {version[0] if version else -1} '
        f"{mapping('input_map', inputs)} {mapping('output_map', outputs)} }}"
        for model, inputs, outputs, *version in steps
    ]
    scheduling = "ensemble_scheduling {\n" + "\n".join(lines) + "\n}\n"
    return write_model(repository, name, f'platform: "ensemble"\n{config}\n{scheduling}')


def write_chain(repository, name, models, config=X_TO_Y):
    """An ensemble that passes X through each of `models` in turn."""
    tensors = ["X", *(f"t{i}" for i in range(1, len(models))), "Y"]
    steps = [(model, {"X": tensors[i]}, {"Y": tensors[i + 1]}) for i, model in enumerate(models)]
    return write_ensemble(repository, name, steps, config)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def free_ports(count):
    return [_reserve_port() for _ in range(count)]


def _reserve_port():
    """A port in TIME_WAIT: a server can bind it, but no parallel test is given it for a minute."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()) as client:
            listener.accept()[0].close()
            client.recv(1)
        return listener.getsockname()[1]


def infer_inputs(client_module, arrays):
    inputs = []
    for name, array in arrays.items():
        tensor = client_module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
        inputs.append(tensor.set_data_from_numpy(array))
    return inputs


@dataclass
class Server:
    process: subprocess.Popen
    log_path: Path
    http: str  # host:port
    grpc: str
    metrics: str

    def log(self):
        return self.log_path.read_text(errors="replace")

    def grpc_client(self):
        return tritonclient.grpc.InferenceServerClient(self.grpc)

    def http_client(self, **options):
        return tritonclient.http.InferenceServerClient(self.http, **options)

    def infer(self, model, arrays, outputs=(), **options):
        """Call a model over gRPC. `arrays` is a dict, or the numbers of an FP32 input X."""
        if not isinstance(arrays, dict):
            arrays = {"X": np.asarray(arrays, np.float32)}
        wanted = [tritonclient.grpc.InferRequestedOutput(name) for name in outputs]
        with self.grpc_client() as client:
            inputs = infer_inputs(tritonclient.grpc, arrays)
            result = client.infer(model, inputs, outputs=wanted, **options)
        return {out.name: result.as_numpy(out.name) for out in result.get_response().outputs}

    def statistics(self, model):
        with self.grpc_client() as client:
            return client.get_inference_statistics(model).model_stats[0]

    def metric(self, name, **labels):
        """The sum of the samples with this name and these labels."""
        with urllib.request.urlopen(f"http://{self.metrics}/metrics") as reply:
            families = text_string_to_metric_families(reply.read().decode())
        values = [
            sample.value
            for family in families
            for sample in family.samples
            if sample.name in (name, f"{name}_total") and labels.items() <= sample.labels.items()
        ]
        assert values, f"no sample of {name} with {labels}"
        return sum(values)

    def answers(self, path):
        try:
            with urllib.request.urlopen(f"http://{self.http}{path}", timeout=5):
                return True
        except OSError:
            return False

    def has_started(self):
        """Whether the models have loaded, or failed to."""
        return "Started " in self.log() or self.answers("/v2/health/ready")

    def is_ready(self, model):
        return self.answers(f"/v2/models/{model}/ready")

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self, model):
        """The running workers whose process name starts with the model's."""
        found = []
        for process in self.family():
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name().startswith(model) and is_running(process):
                    found.append(process)
        return found


def launch(repository, *flags, env=None, ports=None):
    """Start the server, without waiting for it. Whatever still runs at the end is killed."""
    command = [sys.executable, "-m", "pyruntime.serve", f"--model-repository={repository}"]
    return launch_command(command, *flags, env=env, ports=ports)


@contextlib.contextmanager
def launch_command(command, *flags, env=None, ports=None):
    """As `launch`, for any command that becomes the server and passes on further flags."""
    ports = dict(zip(("http", "grpc", "metrics"), free_ports(3), strict=True)) | (ports or {})
    argv = [*command, *(f"--{endpoint}-port={port}" for endpoint, port in ports.items())]
    # Only the tests that ask for a GPU see one, so that KIND_AUTO means the same everywhere.
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | (env or {})
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([*argv, *flags], stdout=log, stderr=log, cwd="/", env=variables)
        addresses = {endpoint: f"127.0.0.1:{port}" for endpoint, port in ports.items()}
        server = Server(process, Path(log.name), **addresses)
        try:
            yield server
        finally:
            process.kill()
            process.wait()
            print(server.log())


def serve(repository, *flags, env=None, ports=None, keeps_tensors=False):
    """A live server. On the way out it must have leaked no block, and must exit cleanly."""
    return serving(launch(repository, *flags, env=env, ports=ports), keeps_tensors)


@contextlib.contextmanager
def serving(launching, keeps_tensors=False):
    with launching as server:
        wait_until(
            lambda: server.process.poll() is not None or server.has_started(),
            seconds=100,  # each PyTorch worker spends seconds on its imports
        )
        assert server.process.poll() is None, server.log()
        yield server
        if not keeps_tensors:
            wait_until(lambda: server.metric("pyruntime_pool_leased_bytes") == 0)
        family = server.family()
        server.process.send_signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(2)
        if "for the open sequences" in server.log() and "] stopping;" not in server.log():
            server.process.send_signal(signal.SIGTERM)  # the test has left them for good
        assert server.process.wait(30) == 0
        wait_until(lambda: not any(map(is_running, family)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def refusal(repository, *flags):
    """The log of a server that must refuse to start."""
    with launch(repository, *flags) as server:
        assert server.process.wait(60) == 1, server.log()
        return server.log()
