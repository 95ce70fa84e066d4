"""Wraps a TensorRT execution context: one profile of an engine, with tensors bound to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import cupy
import numpy as np
import tensorrt as trt

from pyruntime._worker import DeviceArray, TritonModelException, device_empty
from pyruntime.backends.base import LoadError
from pyruntime.backends.common.arrays import AnyArray, Shape, Shapes, address_of
from pyruntime.backends.common.errors import RunError, bad_request
from pyruntime.backends.tensorrt.engine import LOGGER, Engine
from pyruntime.backends.tensorrt.engine_info import Profile


class Workspace:
    """What an instance's contexts share, since only one of them runs at a time."""

    def __init__(self, engine: Engine, profiles: list[Profile], device: int) -> None:
        self.engine = engine
        self.device = device
        self.stream = cupy.cuda.Stream(non_blocking=True)
        size_for = engine.native.get_device_memory_size_for_profile_v2
        # Never empty: its address also stands for empty tensors, which may not be null.
        self.scratch = cupy.cuda.Memory(max(1, *(size_for(one.index) for one in profiles)))


class _OutputAllocator(trt.IOutputAllocator):  # type: ignore[misc]
    """Gives pool memory to an output whose shape depends on data, once TensorRT knows its size."""

    def __init__(self, device: int) -> None:
        trt.IOutputAllocator.__init__(self)
        self._device = device
        self.memory: DeviceArray | None = None
        self.shape: Shape = ()

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        try:
            self.memory = device_empty(self._device, [max(size, 1)], np.uint8)
        except TritonModelException:  # which fails the run; an exception could not get past C++
            return 0
        return self.memory.address

    def notify_shape(self, name: str, shape: Any) -> None:
        self.shape = tuple(shape)


class ExecutionContext:
    def __init__(self, workspace: Workspace, profile: Profile) -> None:
        self._workspace = workspace
        self._engine_info = workspace.engine.info
        strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
        self._native = workspace.engine.native.create_execution_context(strategy)
        if self._native is None:
            raise LoadError(f"TensorRT cannot make an execution context: {LOGGER.take_errors()}")
        if profile.index:
            self._native.set_optimization_profile_async(profile.index, workspace.stream.ptr)
        self._native.set_device_memory(workspace.scratch.ptr, workspace.scratch.size)
        self._allocators: dict[str, _OutputAllocator] = {}

    def bind(self, arrays: Mapping[str, AnyArray]) -> None:
        for name, array in arrays.items():
            address = address_of(array) if array.nbytes else self._workspace.scratch.ptr
            if not self._native.set_tensor_address(name, address):
                raise RunError(f"TensorRT cannot bind {name!r}: {LOGGER.take_errors()}")

    def resize(self, shapes: Shapes) -> Shapes:
        """The outputs' shapes, with -1 where it depends on data. Bind shape tensors first."""
        try:
            fits = all(self._native.set_input_shape(*item) for item in shapes.items())
            fits = fits and not self._native.infer_shapes()
        except RuntimeError:  # each input is in its range, but they don't go together
            fits = False
        if not fits:
            found = ", ".join(f"{name!r} {list(shape)}" for name, shape in shapes.items())
            raise bad_request(f"the engine cannot take {found}: {LOGGER.take_errors()}")
        return {
            name: (-1,) if name in self._allocators else tuple(self._native.get_tensor_shape(name))
            for name in self._engine_info.signature.outputs
        }

    def use_output_allocator(self, name: str) -> None:
        if name not in self._allocators:
            self._allocators[name] = _OutputAllocator(self._workspace.device)
            self._native.set_output_allocator(name, self._allocators[name])
        self._native.set_tensor_address(name, 0)  # the last run's memory has been given away

    def enqueue(self) -> None:
        if not self._native.execute_async_v3(self._workspace.stream.ptr):
            raise RunError(f"TensorRT failed: {LOGGER.take_errors()}")

    def take_allocated_outputs(self) -> dict[str, DeviceArray]:
        """Takes the outputs of the allocators, so that they can be sent without a copy."""
        outputs = {}
        for name, allocator in self._allocators.items():
            memory, allocator.memory = allocator.memory, None
            shape, allocator.shape = allocator.shape, ()
            if memory is not None and shape:
                outputs[name] = memory.view(shape, self._engine_info.signature.outputs[name].dtype)
        return outputs
