"""Builds a TensorRT plan from an ONNX file, when `plan_cache.py` has none for it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tensorrt as trt

from pyruntime.backends.base import LoadError
from pyruntime.backends.common.arrays import Shapes
from pyruntime.backends.tensorrt.engine import LOGGER
from pyruntime.backends.tensorrt.engine_info import ShapeRange
from pyruntime.backends.tensorrt.settings import BOUNDS, BuildOptions


class PlanBuilder:
    """Parses the file and works out its inputs' ranges, which is quick. Only `build` is slow."""

    def __init__(self, path: Path, options: BuildOptions) -> None:
        self._path = path
        self._options = options
        if options.precision != "FP32" and not hasattr(trt.BuilderFlag, options.precision):
            raise LoadError(
                f"TensorRT {trt.__version__} takes each layer's precision from the file; "
                f"export the model in {options.precision}, "
                "and remove the parameter 'precision_mode'"
            )
        self._builder = trt.Builder(LOGGER)
        self._network = self._builder.create_network(0)
        self._parser = trt.OnnxParser(self._network, LOGGER)  # it owns the network's weights
        if not self._parser.parse_from_file(str(path)):
            errors = map(self._parser.get_error, range(self._parser.num_errors))
            reason = "; ".join(map(str, errors)) or LOGGER.take_errors()
            raise LoadError(f"TensorRT {trt.__version__} cannot read {path}: {reason}")
        inputs = map(self._network.get_input, range(self._network.num_inputs))
        self._inputs = {tensor.name: tensor for tensor in inputs}
        self._profiles = [self._ranges(given) for given in options.profiles]

    @property
    def cache_key(self) -> object:
        """What determines the plan, apart from the files, TensorRT's version and the GPU."""
        return self._profiles, self._options.precision, self._options.workspace_bytes

    def build(self) -> Any:
        config = self._builder.create_builder_config()
        if self._options.precision == "FP32":
            config.clear_flag(trt.BuilderFlag.TF32)
        else:
            config.set_flag(getattr(trt.BuilderFlag, self._options.precision))
        if self._options.workspace_bytes:
            config.set_memory_pool_limit(
                trt.MemoryPoolType.WORKSPACE, self._options.workspace_bytes
            )
        for ranges in filter(None, self._profiles):
            profile = self._builder.create_optimization_profile()
            for name, one in ranges.items():
                is_shape = self._inputs[name].is_shape_tensor
                bound = profile.set_shape_input if is_shape else profile.set_shape
                bound(name, one.min_shape, one.opt_shape, one.max_shape)
            config.add_optimization_profile(profile)
        plan = self._builder.build_serialized_network(self._network, config)
        if plan is None:
            raise LoadError(f"TensorRT cannot build {self._path}: {LOGGER.take_errors()}")
        return plan

    def _ranges(self, given: tuple[Shapes, ...]) -> dict[str, ShapeRange]:
        for key, shapes in zip(BOUNDS, given, strict=True):
            if unknown := shapes.keys() - self._inputs.keys():
                raise LoadError(
                    f"parameter {key!r} names {min(unknown)!r}, "
                    f"but the model's inputs are {list(self._inputs)}"
                )
        return {
            name: self._range(tensor, given)
            for name, tensor in self._inputs.items()
            if tensor.is_shape_tensor or -1 in tuple(tensor.shape)
        }

    def _range(self, tensor: Any, given: tuple[Shapes, ...]) -> ShapeRange:
        name, options = tensor.name, self._options
        dims = list(tensor.shape)
        if tensor.is_shape_tensor:
            dims = [-1] * (dims[0] if dims else 1)
        elif len(configured := options.configured.get(name, ())) == len(dims):
            dims = [size if size >= 0 else configured[axis] for axis, size in enumerate(dims)]
        min_shape, opt_shape, max_shape = (shapes.get(name) for shapes in given)
        if max_shape is None:
            has_rows = dims[0] < 0 and options.max_rows and not tensor.is_shape_tensor
            max_shape = (options.max_rows, *dims[1:]) if has_rows else tuple(dims)
            if -1 in max_shape:
                example = "x".join(str(size if size >= 0 else 64) for size in max_shape)
                raise LoadError(
                    f"input {name!r} has variable sizes, {dims}, and TensorRT needs their limits; "
                    f"add the parameter 'max_shapes', with a value such as '{name}:{example}'"
                )
        min_shape = min_shape or tuple(size if size >= 0 else 1 for size in dims)
        found = ShapeRange(min_shape, opt_shape or max_shape, max_shape)
        is_valid = len(min_shape) == len(max_shape) == len(dims) and found.contains(found.opt_shape)
        if not is_valid or any(
            size >= 0 and not size == low == high
            for size, low, high in zip(dims, min_shape, max_shape, strict=True)
        ):
            raise LoadError(
                f"input {name!r} has the sizes {dims}, but its {', '.join(BOUNDS)} are "
                f"{list(min_shape)}, {list(found.opt_shape)}, {list(max_shape)}; "
                "each must fit those sizes, and be no smaller than the one before"
            )
        return found
