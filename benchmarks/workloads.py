"""The models that the benchmark serves, and the requests that it sends."""

import itertools
import json
import sys
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import grpc
import numpy as np
import yaml
from numpy.typing import ArrayLike, NDArray

from pyruntime.config.schema import Message, message_class

INFER_PATH = "/inference.GRPCInferenceService/ModelInfer"
STREAM_PATH = "/inference.GRPCInferenceService/ModelStreamInfer"

Floats = NDArray[np.float32]

TENSORS = """
input { name: "X" data_type: TYPE_FP32 dims: [-1] }
output { name: "Y" data_type: TYPE_FP32 dims: [-1] }
"""
BATCH_SIZE = 32
_BATCHED = f"""
max_batch_size: {BATCH_SIZE}
dynamic_batching {{}}
"""
_MODEL = """
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        inputs = (pb_utils.get_input_tensor_by_name(one, "X").as_numpy() for one in requests)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", {})]) for x in inputs]
"""
EXPRESSIONS = {
    "first": "x + 1",
    "second": "x + 1",
    "third": "x + 1",
    "widen": "np.full(2**21, x[0])",
    "narrow": "x[:16].copy()",
}
ENSEMBLES = {
    "small": ["first", "second", "third"],
    "large_request": ["first", "second", "narrow"],
    "large_between": ["widen", "second", "narrow"],
}


def write_repository(root: Path) -> Path:
    for name, expression in EXPRESSIONS.items():
        write_expression(root, name, expression)
    write_expression(root, "batched", "x + 1", _BATCHED)
    write_chains(root, ENSEMBLES, TENSORS)
    return root


def write_expression(root: Path, name: str, expression: str, settings: str = "") -> None:
    """A model whose output Y is an expression of `x`, its input X."""
    config = TENSORS + "instance_group { kind: KIND_CPU }" + settings
    write_model(root, name, config, _MODEL.format(expression))


def write_model(root: Path, name: str, config: str, source: str) -> None:
    (root / name / "1").mkdir(parents=True)
    (root / name / "config.pbtxt").write_text(config)
    (root / name / "1" / "model.py").write_text(source)


def inference_graph(name: str, steps: list[dict[str, str]]) -> dict[str, object]:
    """The manifest of a sequence of these steps."""
    return {
        "apiVersion": "serving.kserve.io/v1alpha1",
        "kind": "InferenceGraph",
        "metadata": {"name": name},
        "spec": {"nodes": {"root": {"routerType": "Sequence", "steps": steps}}},
    }


def write_manifests(path: Path, models: Sequence[str]) -> Path:
    """A chain of the models as the InferenceGraph `sequence`, and as the Pipeline `pipeline`."""
    first, *rest = models
    services = [{"serviceName": one, "data": "$response", "dependency": "Hard"} for one in rest]
    services.insert(0, {"serviceName": first, "dependency": "Hard"})
    steps = [
        {"name": one, "inputs": [last], "tensorMap": {f"{last}.outputs.Y": "X"}}
        for last, one in itertools.pairwise(models)
    ]
    pipeline = {
        "apiVersion": "mlops.seldon.io/v1alpha1",
        "kind": "Pipeline",
        "metadata": {"name": "pipeline"},
        "spec": {"steps": [{"name": first}, *steps], "output": {"steps": [models[-1]]}},
    }
    path.write_text(yaml.safe_dump_all([inference_graph("sequence", services), pipeline]))
    return path


def infer_request(model: str, numbers: ArrayLike) -> Message:
    x = np.asarray(numbers, np.float32)
    tensor = {"name": "X", "datatype": "FP32", "shape": x.shape}
    return message_class("ModelInferRequest")(
        model_name=model, inputs=[tensor], raw_input_contents=[x.tobytes()]
    )


def write_chains(root: Path, chains: Mapping[str, Sequence[str]], declared: str) -> None:
    """Ensembles whose steps each turn X into Y. `declared` is their inputs and outputs."""
    for name, models in chains.items():
        (root / name / "1").mkdir(parents=True)
        tensors = ["X", *models[:-1], "Y"]
        steps = " ".join(
            f'step {{ model_name: "{model}" model_version: -1 '
            f'input_map {{ key: "X" value: "{tensors[i]}" }} '
            f'output_map {{ key: "Y" value: "{tensors[i + 1]}" }} }}'
            for i, model in enumerate(models)
        )
        config = f'platform: "ensemble" {declared} ensemble_scheduling {{ {steps} }}'
        (root / name / "config.pbtxt").write_text(config)


@dataclass(frozen=True)
class Workload:
    title: str
    model: str
    protocol: str = "grpc"
    floats: int = 16
    in_flight: int = 1
    answer: Callable[[Floats], Floats] | None = None  # the right Y for an X, if that is known
    is_batched: bool = False  # X has a batch dimension
    connections: int = 4  # at most, for gRPC. HTTP has one for each request in flight.

    def x(self) -> Floats:
        shape = (1, self.floats) if self.is_batched else (self.floats,)
        return np.random.default_rng(0).random(shape, np.float32)

    def request(self) -> Message:
        return infer_request(self.model, self.x())

    def body(self) -> bytes:
        if self.protocol == "http":
            x = self.x()
            tensor = {"name": "X", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
            return json.dumps({"inputs": [tensor]}).encode()
        message: bytes = self.request().SerializeToString()
        return b"\0" + len(message).to_bytes(4, "big") + message

    def expected(self) -> Floats | None:
        return self.answer(self.x()).ravel() if self.answer else None

    def check(self, ports: Mapping[str, int]) -> None:
        """Sends one request, and ends the program if its answer is wrong."""
        ask = self._ask_http if self.protocol == "http" else self._ask_grpc
        found, expected = ask(ports[self.protocol]), self.expected()
        if expected is None:
            return
        if found.shape != expected.shape or not np.allclose(found, expected, atol=1e-5):
            sys.exit(f"{self.title}: {self.model} answered {found}, and not {expected}")

    def h2load_arguments(self, port: int) -> list[str]:
        if self.protocol == "http":
            headers = ["--header=content-type: application/json"]
            return ["--h1", f"--clients={self.in_flight}", *headers, self._url(port)]
        clients = min(self.in_flight, self.connections)
        return [
            f"--clients={clients}",
            f"--max-concurrent-streams={self.in_flight // clients}",
            "--header=content-type: application/grpc",
            "--header=te: trailers",
            f"http://127.0.0.1:{port}{INFER_PATH}",
        ]

    def _url(self, port: int) -> str:
        return f"http://127.0.0.1:{port}/v2/models/{self.model}/infer"

    def _ask_http(self, port: int) -> Floats:
        headers = {"content-type": "application/json"}
        request = urllib.request.Request(self._url(port), self.body(), headers)
        with urllib.request.urlopen(request, timeout=60) as reply:
            return np.array(json.load(reply)["outputs"][0]["data"], np.float32)

    def _ask_grpc(self, port: int) -> Floats:
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            reply = channel.unary_unary(INFER_PATH)(self.request().SerializeToString(), timeout=60)
        response = message_class("ModelInferResponse").FromString(reply)
        return np.frombuffer(response.raw_output_contents[0], np.float32)


_ONE = Workload("One model, 16 floats", "first", answer=lambda x: x + 1)
_BATCHES = replace(_ONE, model="batched", is_batched=True)
CHAIN = Workload("Three steps, 16 floats", "small", answer=lambda x: x + 1 + 1 + 1)
_IMAGE = Workload(
    "Three steps, a 600 KB request", "large_request", floats=150_000, answer=lambda x: x[:16] + 2
)
WORKLOADS = (
    _ONE,
    replace(_ONE, title="One model, 32 in flight", in_flight=32),
    replace(_BATCHES, title="One model, batched, 64 in flight", in_flight=64),
    CHAIN,
    replace(CHAIN, title="Three steps, 32 in flight", in_flight=32),
    _IMAGE,
    Workload(
        "Three steps, 8 MB between them", "large_between", answer=lambda x: np.full(16, x[0] + 1)
    ),
    replace(CHAIN, title="HTTP: three steps, 16 floats", protocol="http"),
    replace(CHAIN, title="HTTP: three steps, 32 in flight", protocol="http", in_flight=32),
    replace(_IMAGE, title="HTTP: three steps, 150,000 floats", protocol="http"),
)
