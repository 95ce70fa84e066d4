"""Triton's model repository. The Triton that pip installs has only the Python backend.

So a whole pipeline is one Python model, which is faster there than an ensemble of them.
"""

from pathlib import Path

from real.pipelines import PIPELINES
from real.servers.deployment import Deployment
from real.servers.pyruntime import BENCHMARKS, declare, write_config

_MODEL = """
import sys

import triton_python_backend_utils as pb_utils

sys.path[:0] = {paths!r}
from real.servers.deployment import Deployment


class TritonPythonModel:
    def initialize(self, args):
        self.runner = Deployment.current().load(args["model_name"])

    def execute(self, requests):
        inputs = [{{one.name(): one.as_numpy() for one in each.inputs()}} for each in requests]
        return [
            pb_utils.InferenceResponse([pb_utils.Tensor(*one) for one in answer.items()])
            for answer in self.runner.run_batch(inputs)
        ]
"""


def write_repository(root: Path, deployment: Deployment, packages: str) -> None:
    """`packages` is the folder of the steps' libraries."""
    source = _MODEL.format(paths=[packages, str(BENCHMARKS)])
    for name in deployment.files:
        config = f'backend: "python"\n{declare(PIPELINES[name], deployment.batch(name))}'
        config += f"instance_group {{ kind: KIND_CPU count: {deployment.workers} }}\n"
        if deployment.batch(name) > 1:
            config += "dynamic_batching {}\n"
        (write_config(root / name, config) / "model.py").write_text(source)
