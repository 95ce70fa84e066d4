"""Runs arrays through an engine, which reads its inputs in place and writes into the pool."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from pyruntime._worker import DeviceArray, device_empty, gather
from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.arrays import (
    AnyArray,
    Arrays,
    Shape,
    Shapes,
    on_device,
    on_host,
    reshaped,
)
from pyruntime.backends.common.errors import RunError, bad_request
from pyruntime.backends.tensorrt.engine import (
    Engine,
    ExecutionContext,
    Profile,
    Workspace,
    nearest_profile,
)

log = logging.getLogger(__name__)

_SMALL_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16)  # sizes at which kernel launches dominate


class TensorRTRunner:
    def __init__(
        self, engine: Engine, profiles: list[Profile], config: Config, device: int
    ) -> None:
        self._device = device
        self._profiles = profiles
        self._inputs = engine.signature.inputs
        self._outputs = engine.signature.outputs
        self._shape_tensors = engine.shape_tensors
        self._workspace = Workspace(engine, profiles, device)
        # One for each, because changing a context's profile is slow.
        self._contexts = {
            profile.index: ExecutionContext(self._workspace, profile) for profile in profiles
        }
        self.graphs = _CudaGraphs(self._workspace, profiles, config)
        # TensorRT writes these whenever it works out shapes, so they stay where they are.
        self._shape_outputs = {
            name: np.zeros(info.dims, info.dtype)
            for name, info in self._outputs.items()
            if name in self._shape_tensors
        }
        for context in self._contexts.values():
            context.bind(self._shape_outputs)

    def run(self, inputs: Arrays, wanted: Sequence[str]) -> Arrays:
        given = {name: self._for_engine(name, inputs[name]) for name in self._inputs}
        outputs = self.graphs.run(given) or self._run(given)
        if missing := [name for name in wanted if name not in outputs]:
            raise RunError(f"TensorRT did not produce output {missing[0]!r}")
        return {name: reshaped(outputs[name], outputs[name].shape or (1,)) for name in wanted}

    def _for_engine(self, name: str, array: AnyArray) -> AnyArray:
        if not self._inputs[name].shape:  # a scalar, which a configuration gives dims of 1
            if array.nbytes != array.dtype.itemsize:
                shape = list(array.shape)
                raise bad_request(f"input {name!r} is a scalar in the engine, but has {shape}")
            array = reshaped(array, ())
        return on_host(array).copy() if name in self._shape_tensors else array

    def _run(self, inputs: dict[str, AnyArray]) -> dict[str, AnyArray]:
        context = self._contexts[self._profile_for(inputs).index]
        placed = {
            name: on_device(array, self._device)
            if array.nbytes and name not in self._shape_tensors
            else array
            for name, array in inputs.items()
        }
        context.bind(placed)
        outputs: dict[str, AnyArray] = {}
        for name, shape in context.resize({n: one.shape for n, one in placed.items()}).items():
            if -1 in shape:
                context.use_output_allocator(name)
            elif name not in self._shape_outputs:  # even one that nobody wants needs an address
                outputs[name] = device_empty(self._device, shape, self._outputs[name].dtype)
        context.bind(outputs)
        try:
            context.enqueue()
        finally:
            self._workspace.stream.synchronize()
            allocated = context.take_allocated_outputs()
        return self._shape_outputs | outputs | allocated

    def _profile_for(self, inputs: dict[str, AnyArray]) -> Profile:
        sizes = {
            name: tuple(array.ravel().tolist()) if name in self._shape_tensors else array.shape
            for name, array in inputs.items()
        }
        if profile := nearest_profile(self._profiles, sizes):
            return profile
        found = ", ".join(f"{name!r} {list(one)}" for name, one in sizes.items())
        raise bad_request(
            f"no optimization profile takes {found}; " + "; ".join(map(str, self._profiles))
        )


class _Graph(NamedTuple):
    native: Any
    context: ExecutionContext  # kept alive for the graph
    outputs: dict[str, DeviceArray]


class _CudaGraphs:
    """CUDA graphs, each of which replays an engine's launches for one set of input shapes.

    A graph holds its context's state and its tensors' addresses. So each has a context of its own,
    and tensors are copied through buffers, which all the graphs share.
    """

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
