"""A model repository as a user would write it: ensembles, built-in backends, and no tuning."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from real.pipelines import PIPELINES
from real.pipelines.base import Pipeline, Step, Tensor

_MODEL = """
import sys
from pathlib import Path

import triton_python_backend_utils as pb_utils

sys.path.append({benchmarks!r})
from real.pipelines import PIPELINES

STEP = PIPELINES[{pipeline!r}].steps[{step}]
INPUTS, OUTPUTS = [one.name for one in STEP.inputs], [one.name for one in STEP.outputs]


class TritonPythonModel:
    def initialize(self, args):
        self.function = STEP.load(Path({files!r}), 1)

    def execute(self, requests):
        return [self.respond(request) for request in requests]

    def respond(self, request):
        inputs = [pb_utils.get_input_tensor_by_name(request, name).as_numpy() for name in INPUTS]
        outputs = map(pb_utils.Tensor, OUTPUTS, self.function(*inputs))
        return pb_utils.InferenceResponse(list(outputs))
"""
BENCHMARKS = Path(__file__).resolve().parents[2]


def write_repository(root: Path, files: Mapping[str, str]) -> None:
    for name, folder in files.items():
        pipeline = PIPELINES[name]
        is_ensemble = len(pipeline.steps) > 1
        for number, step in enumerate(pipeline.steps):
            config = f'backend: "{step.backend}"\n{declare(step, step.max_batch_size)}'
            if step.max_batch_size:
                config += "dynamic_batching {}\n"
            version = write_config(root / (f"{name}_{step.name}" if is_ensemble else name), config)
            if step.file:
                (version / step.file).symlink_to(Path(folder, step.file))
            else:
                where = {"benchmarks": str(BENCHMARKS), "files": folder}
                (version / "model.py").write_text(
                    _MODEL.format(pipeline=name, step=number, **where)
                )
        if is_ensemble:
            write_config(root / name, _ensemble(pipeline))


def write_config(model: Path, config: str) -> Path:
    """Returns the folder of its version."""
    (model / "1").mkdir(parents=True)
    (model / "config.pbtxt").write_text(config)
    return model / "1"


def declare(model: Step | Pipeline, max_batch_size: int) -> str:
    lines = [f"max_batch_size: {max_batch_size}\n"]
    for kind, tensors in ("input", model.inputs), ("output", model.outputs):
        for one in tensors:
            datatype = "STRING" if one.datatype == "BYTES" else one.datatype
            dims = list(one.dims) if max_batch_size else [-1, *one.dims]
            lines += f'{kind} {{ name: "{one.name}" data_type: TYPE_{datatype} dims: {dims} }}\n'
    return "".join(lines)


def _ensemble(pipeline: Pipeline) -> str:
    def maps(kind: str, tensors: Sequence[Tensor]) -> str:
        return "".join(f'    {kind} {{ key: "{t.name}" value: "{t.name}" }}\n' for t in tensors)

    steps = "".join(
        f'  step {{\n    model_name: "{pipeline.name}_{step.name}"\n    model_version: -1\n'
        f"{maps('input_map', step.inputs)}{maps('output_map', step.outputs)}  }}\n"
        for step in pipeline.steps
    )
    tensors = declare(pipeline, min(step.max_batch_size for step in pipeline.steps))
    return f'platform: "ensemble"\n{tensors}ensemble_scheduling {{\n{steps}}}\n'
