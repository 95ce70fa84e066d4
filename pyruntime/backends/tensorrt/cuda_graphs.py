"""CUDA graphs, each of which replays an engine's launches for one set of input shapes.

A graph holds its context's state and its tensors' addresses. So each has a context of its own, and
tensors are copied through buffers, which all the graphs share.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import cupy
import numpy as np

from pyruntime._worker import DeviceArray, device_empty, gather
from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.arrays import AnyArray, Shape, Shapes
from pyruntime.backends.common.errors import RunError
from pyruntime.backends.tensorrt.engine import ExecutionContext, Profile, Workspace, nearest_profile

log = logging.getLogger(__name__)

_SMALL_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)  # sizes at which kernel launches dominate


class _Graph(NamedTuple):
    native: Any
    context: ExecutionContext  # kept alive for the graph
    outputs: dict[str, DeviceArray]


class CudaGraphs:
    def __init__(self, workspace: Workspace, profiles: list[Profile], config: Config) -> None:
        self._workspace = workspace
        self._graphs: dict[tuple[Shape, ...], _Graph] = {}
        self.input_buffers: dict[str, DeviceArray] = {}
        if not config.get("optimization", {}).get("cuda", {}).get("graphs"):
            return
        try:
            self._capture_all(profiles, config)
        except (RunError, cupy.cuda.runtime.CUDARuntimeError) as error:
            log.warning("model %r runs without CUDA graphs: %s", config["name"], error)
            self._graphs, self.input_buffers = {}, {}

    def run(self, inputs: dict[str, AnyArray]) -> dict[str, AnyArray] | None:
        """None if no graph has these shapes. The outputs last until the next run."""
        if not self._graphs:
            return None
        graph = self._graphs.get(tuple(array.shape for array in inputs.values()))
        if graph is None:
            return None
        for name, array in inputs.items():
            buffer = self.input_buffers[name]
            if getattr(array, "address", None) != buffer.address:  # a batch is gathered there
                gather([array], buffer)
        graph.native.launch(self._workspace.stream)
        self._workspace.stream.synchronize()
        return dict(graph.outputs)

    def _capture_all(self, profiles: list[Profile], config: Config) -> None:
        engine = self._workspace.engine
        if engine.shape_tensors:
            raise RunError(f"{min(engine.shape_tensors)!r} is a shape tensor")
        sized: dict[tuple[Shape, ...], tuple[ExecutionContext, Shapes]] = {}
        for shapes, profile in _wanted_shapes(config, profiles):
            if (key := tuple(shapes.values())) not in sized:
                context = ExecutionContext(self._workspace, profile)
                sized[key] = context, shapes | context.resize(shapes)
        if not sized:
            raise RunError("no profile takes the usual batch sizes; add a graph_spec")

        tensors = engine.signature.inputs | engine.signature.outputs
        buffers = {
            name: self._buffer(name, [shapes[name] for _, shapes in sized.values()], info.dtype)
            for name, info in tensors.items()
        }
        for key, (context, shapes) in sized.items():
            views = {
                name: buffers[name].view(shapes[name], tensors[name].dtype) for name in tensors
            }
            context.bind(views)
            outputs = {name: views[name] for name in engine.signature.outputs}
            self._graphs[key] = _Graph(self._capture(context), context, outputs)
        self.input_buffers = {name: buffers[name] for name in engine.signature.inputs}
        log.info("model %r has %d CUDA graphs", config["name"], len(self._graphs))

    def _buffer(self, name: str, shapes: list[Shape], dtype: np.dtype[Any]) -> DeviceArray:
        """Zeroed, since the run before a capture reads it, perhaps as indices."""
        if any(-1 in shape for shape in shapes):
            raise RunError(f"the shape of output {name!r} depends on data")
        size = max(1, *map(math.prod, shapes)) * dtype.itemsize
        buffer = device_empty(self._workspace.device, [size], np.uint8)
        cupy.cuda.runtime.memsetAsync(buffer.address, 0, size, self._workspace.stream.ptr)
        self._workspace.stream.synchronize()  # it is dropped if a later step fails
        return buffer

    def _capture(self, context: ExecutionContext) -> Any:
        stream = self._workspace.stream
        context.enqueue()  # the first run with new shapes does work that cannot be captured
        stream.synchronize()
        stream.begin_capture()
        try:
            context.enqueue()
        finally:
            graph = stream.end_capture()
        return graph


def _wanted_shapes(config: Config, profiles: list[Profile]) -> Iterator[tuple[Shapes, Profile]]:
    """The input shapes to capture. An unspecified size is the one that a profile was tuned for."""
    specs = config["optimization"]["cuda"]["graph_spec"]
    for spec in specs or [{"batch_size": rows, "input": {}} for rows in _batch_sizes(config)]:
        candidates = [_shapes_of(spec, profile, config) for profile in profiles]
        fitting = [(one, found) for one in candidates if (found := nearest_profile(profiles, one))]
        if specs and not fitting:
            found_shapes = ", ".join(f"{name!r} {list(one)}" for name, one in candidates[0].items())
            raise LoadError(
                f"a graph_spec has {found_shapes}, but " + "; ".join(map(str, profiles))
            )
        yield from fitting


def _shapes_of(spec: Config, profile: Profile, config: Config) -> Shapes:
    if unknown := spec["input"].keys() - profile.ranges.keys():
        raise LoadError(
            f"a graph_spec has input {min(unknown)!r}, "
            f"but the engine's inputs are {list(profile.ranges)}"
        )
    rows = (spec["batch_size"],) if config["max_batch_size"] > 0 else ()
    return {
        name: rows + tuple(spec["input"][name]["dim"])
        if name in spec["input"]
        else rows + one.opt_shape[len(rows) :]
        for name, one in profile.ranges.items()
    }


def _batch_sizes(config: Config) -> list[int]:
    max_rows = config["max_batch_size"]
    batcher = config.get("dynamic_batching") or config.get("sequence_batching", {}).get("oldest")
    preferred = batcher["preferred_batch_size"] if batcher else ()
    return sorted({size for size in (*_SMALL_BATCHES, *preferred, max_rows) if size <= max_rows})
