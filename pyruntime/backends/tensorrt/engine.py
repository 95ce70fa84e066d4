"""Wraps TensorRT's objects: an engine, its optimization profiles, and its execution contexts."""

from __future__ import annotations

import collections
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np
import tensorrt as trt

from pyruntime._worker import DeviceArray, TritonModelException, device_empty
from pyruntime.backends.base import LoadError
from pyruntime.backends.common.arrays import AnyArray, Shape, Shapes, address_of
from pyruntime.backends.common.errors import RunError, bad_request
from pyruntime.backends.common.signature import ModelSignature, TensorInfo

log = logging.getLogger(__name__)

_ONNX_NAMES = {"HALF": "float16", "BF16": "bfloat16"}  # the others differ only in their case
_KEPT_ERRORS = 4


@dataclass(frozen=True)
class ShapeRange:
    """The bounds of an input's shape in one profile, or of a shape tensor's values."""

    min_shape: Shape
    opt_shape: Shape
    max_shape: Shape

    def __repr__(self) -> str:
        """This is hashed into the names of cached plans, so a change would have them rebuilt."""
        return f"Range(least={self.min_shape}, best={self.opt_shape}, most={self.max_shape})"

    def contains(self, sizes: Shape) -> bool:
        return len(sizes) == len(self.min_shape) and all(
            low <= size <= high
            for low, size, high in zip(self.min_shape, sizes, self.max_shape, strict=True)
        )


@dataclass(frozen=True)
class Profile:
    index: int
    ranges: dict[str, ShapeRange]  # by input

    def contains(self, sizes: Shapes) -> bool:
        return all(self.ranges[name].contains(one) for name, one in sizes.items())

    def distance(self, sizes: Shapes) -> int:
        """How far `sizes` are from those that the profile was tuned for."""
        return sum(
            abs(size - opt_shape)
            for name, one in sizes.items()
            for size, opt_shape in zip(one, self.ranges[name].opt_shape, strict=True)
        )

    @property
    def max_rows(self) -> int:
        return min(
            (one.max_shape[0] if one.max_shape else 0 for one in self.ranges.values()), default=0
        )

    def __str__(self) -> str:
        ranges = (
            f"{name!r} from {list(one.min_shape)} to {list(one.max_shape)}"
            for name, one in self.ranges.items()
        )
        return f"profile {self.index} takes {', '.join(ranges)}"


def nearest_profile(profiles: Sequence[Profile], sizes: Shapes) -> Profile | None:
    fitting = (profile for profile in profiles if profile.contains(sizes))
    return min(fitting, key=lambda profile: profile.distance(sizes), default=None)


class _Logger(trt.ILogger):  # type: ignore[misc]
    """Keeps recent errors, since a TensorRT call that fails returns only None or False."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self._errors: collections.deque[str] = collections.deque(maxlen=_KEPT_ERRORS)

    def log(self, severity: Any, message: str) -> None:
        if severity in (trt.ILogger.Severity.INTERNAL_ERROR, trt.ILogger.Severity.ERROR):
            self._errors.append(message)
        level = logging.WARNING if severity == trt.ILogger.Severity.WARNING else logging.DEBUG
        log.log(level, "TensorRT: %s", message)

    def take_errors(self) -> str:
        errors = "; ".join(self._errors)
        self._errors.clear()
        return errors or "it gave no reason"


LOGGER = _Logger()  # TensorRT keeps the first that it is given for the life of the process


class UnreadablePlan(LoadError):
    """The plan is damaged, or was built by another TensorRT or for another GPU."""


class Engine:
    def __init__(self, source: str, plan: Any, allows_host_code: bool) -> None:
        """`source` is the plan's path, which identifies it."""
        self.source = source
        self._runtime = trt.Runtime(LOGGER)  # which must outlive the engine
        self._runtime.engine_host_code_allowed = allows_host_code
        self.native = self._runtime.deserialize_cuda_engine(plan)
        if self.native is None:
            raise UnreadablePlan(
                f"TensorRT {trt.__version__} cannot load {source}: {LOGGER.take_errors()}. A plan "
                "needs the version of TensorRT and the kind of GPU that built it; a model.onnx in "
                "its place is built here"
            )
        names = list(map(self.native.get_tensor_name, range(self.native.num_io_tensors)))
        self.signature = _signature(self.native, names)
        # The tensors whose values are shapes, which live on the host.
        self.shape_tensors = {
            name
            for name in names
            if self.native.get_tensor_location(name) == trt.TensorLocation.HOST
        }
        self.profiles = [
            Profile(index, {name: self._range(name, index) for name in self.signature.inputs})
            for index in range(self.native.num_optimization_profiles)
        ]

    def _range(self, name: str, profile: int) -> ShapeRange:
        if name in self.shape_tensors:  # by position: the binding has its keywords swapped
            return ShapeRange(*map(tuple, self.native.get_tensor_profile_values(profile, name)))
        if -1 not in (dims := self.signature.inputs[name].dims):
            return ShapeRange(*[tuple(dims)] * 3)
        return ShapeRange(*map(tuple, self.native.get_tensor_profile_shape(name, profile)))


def _signature(engine: Any, names: list[str]) -> ModelSignature:
    signature = ModelSignature({}, {}, {})
    for name in names:
        _check_bindable(engine, name)
        element = engine.get_tensor_dtype(name).name
        onnx_type = f"tensor({_ONNX_NAMES.get(element, element.lower())})"
        shape = tuple(None if size < 0 else size for size in engine.get_tensor_shape(name))
        is_input = engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        side = signature.inputs if is_input else signature.outputs
        side[name] = TensorInfo(name, onnx_type, shape, optional=False)
    return signature


def _check_bindable(engine: Any, name: str) -> None:
    for index in range(engine.num_optimization_profiles):
        if (layout := engine.get_tensor_format(name, index)) != trt.TensorFormat.LINEAR:
            raise LoadError(
                f"tensor {name!r} has the format {layout.name}; "
                "build the engine with linear inputs and outputs"
            )
    # Older versions have no aliases. An input is mapped read-only, and other steps may share it.
    if hasattr(engine, "get_aliased_input_tensor") and (
        aliased := engine.get_aliased_input_tensor(name)
    ):
        raise LoadError(
            f"output {name!r} is written over input {aliased!r}; "
            "build the engine without layers that update an input in place"
        )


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
    """One profile of an engine, with tensors bound to it."""

    def __init__(self, workspace: Workspace, profile: Profile) -> None:
        self._workspace = workspace
        self._outputs = workspace.engine.signature.outputs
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
            for name in self._outputs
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
                outputs[name] = memory.view(shape, self._outputs[name].dtype)
        return outputs
