"""A pipeline is a list of steps over named tensors, whose first dimension is the batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Tensors = dict[str, Array]
Function = Callable[..., Sequence[Array]]  # from a step's inputs to its outputs, in their order
DTYPES = {"BYTES": object, "FP32": np.float32, "INT64": np.int64}


@dataclass(frozen=True)
class Tensor:
    name: str
    datatype: str
    dims: tuple[int, ...]  # without the batch's


@dataclass(frozen=True)
class Step:
    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    load: Callable[[Path, int], Function]  # given the pipeline's files and a number of threads
    max_batch_size: int  # 0 if it changes the number of rows
    backend: str = "python"  # in pyruntime, any other one loads `file`, in place of `load`
    file: str = ""


@dataclass(frozen=True)
class Pipeline:
    name: str
    steps: Sequence[Step]
    files: Callable[[], Path]  # the folder of its weights, which the first call downloads
    requests: Callable[[], list[Tensors]]  # of one row each
    is_binary: bool = False  # its sole input travels as bytes, and not as JSON
    in_flight: int = 1  # for each core, to saturate a server
    batch: int = 1  # the most requests in a rival's batch
    p99_target_s: float = 0

    @property
    def inputs(self) -> Sequence[Tensor]:
        return self.steps[0].inputs

    @property
    def outputs(self) -> Sequence[Tensor]:
        return self.steps[-1].outputs


class Runner:
    """All of a pipeline's steps in this process, as the floor and the rivals run them."""

    def __init__(self, pipeline: Pipeline, files: Path, threads: int) -> None:
        self._outputs = [one.name for one in pipeline.outputs]
        self._steps = [
            (
                step.load(files, threads),
                [one.name for one in step.inputs],
                [one.name for one in step.outputs],
            )
            for step in pipeline.steps
        ]

    def run(self, request: Mapping[str, Array]) -> Tensors:
        known = dict(request)
        for function, inputs, outputs in self._steps:
            known.update(zip(outputs, function(*[known[name] for name in inputs]), strict=True))
        return {name: known[name] for name in self._outputs}

    def run_batch(self, requests: Sequence[Tensors]) -> list[Tensors]:
        if len(requests) == 1:
            return [self.run(requests[0])]
        joined = {name: np.concatenate([one[name] for one in requests]) for name in requests[0]}
        answers = self.run(joined).items()
        return [{name: rows[i : i + 1] for name, rows in answers} for i in range(len(requests))]


def python_step(
    name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], function: Function, rows: int
) -> Step:
    """One that has nothing to load."""
    return Step(name, inputs, outputs, lambda files, threads: function, rows)


def onnx_step(name: str, inputs: Sequence[Tensor], output: Tensor, rows: int) -> Step:
    load = functools.partial(_load_onnx, [one.name for one in inputs])
    return Step(name, inputs, [output], load, rows, "onnxruntime", "model.onnx")


def _load_onnx(names: Sequence[str], files: Path, threads: int) -> Function:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(files / "model.onnx", options)
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))
