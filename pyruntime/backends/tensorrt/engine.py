"""Deserializes a plan into a TensorRT engine, and reads its tensors and optimization profiles."""

from __future__ import annotations

import collections
import logging
from typing import Any

import tensorrt as trt

from pyruntime.backends.base import LoadError
from pyruntime.backends.common.signature import ModelSignature, TensorInfo
from pyruntime.backends.tensorrt.engine_info import EngineInfo, Profile, ShapeRange

log = logging.getLogger(__name__)

_ONNX_NAMES = {"HALF": "float16", "BF16": "bfloat16"}  # the others differ only in their case
_KEPT_ERRORS = 4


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
        self.info = _engine_info(self.native)


def _engine_info(engine: Any) -> EngineInfo:
    inputs: dict[str, TensorInfo] = {}
    outputs: dict[str, TensorInfo] = {}
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        _check_bindable(engine, name)
        element = engine.get_tensor_dtype(name).name
        shape = tuple(None if size < 0 else size for size in engine.get_tensor_shape(name))
        side = inputs if engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT else outputs
        side[name] = TensorInfo(
            name, f"tensor({_ONNX_NAMES.get(element, element.lower())})", shape, False
        )
    shape_tensors = frozenset(
        name
        for name in inputs | outputs
        if engine.get_tensor_location(name) == trt.TensorLocation.HOST
    )

    def range_of(name: str, index: int) -> ShapeRange:
        if name in shape_tensors:  # by position: the binding has its keywords the wrong way round
            return ShapeRange(*map(tuple, engine.get_tensor_profile_values(index, name)))
        if -1 not in inputs[name].dims:
            return ShapeRange(*[tuple(inputs[name].dims)] * 3)
        return ShapeRange(*map(tuple, engine.get_tensor_profile_shape(name, index)))

    profiles = [
        Profile(index, {name: range_of(name, index) for name in inputs})
        for index in range(engine.num_optimization_profiles)
    ]
    return EngineInfo(ModelSignature(inputs, {}, outputs), shape_tensors, profiles)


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
