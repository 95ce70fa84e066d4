"""Runs arrays through an engine, which reads its inputs in place and writes into the pool."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pyruntime._worker import device_empty
from pyruntime.backends.base import Config
from pyruntime.backends.common.arrays import AnyArray, Arrays, on_device, on_host, reshaped
from pyruntime.backends.common.errors import RunError, bad_request
from pyruntime.backends.tensorrt.cuda_graphs import CudaGraphs
from pyruntime.backends.tensorrt.engine import (
    Engine,
    ExecutionContext,
    Profile,
    Workspace,
    nearest_profile,
)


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
        self.graphs = CudaGraphs(self._workspace, profiles, config)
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
