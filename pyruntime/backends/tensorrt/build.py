"""Builds a plan from an ONNX file."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import tensorrt as trt

from pyruntime.backends.base import LoadError
from pyruntime.backends.tensorrt.engine import LOGGER
from pyruntime.backends.tensorrt.outline import Range
from pyruntime.backends.tensorrt.settings import BOUNDS, Recipe, Shapes


class Blueprint:
    """A parsed file, and the ranges of its inputs. Making one is quick, and building is not."""

    def __init__(self, path: Path, recipe: Recipe) -> None:
        self._path = path
        self._recipe = recipe
        if recipe.precision != "FP32" and not hasattr(trt.BuilderFlag, recipe.precision):
            raise LoadError(
                f"TensorRT {trt.__version__} takes each layer's precision from the file; "
                f"export the model in {recipe.precision}, and remove the parameter 'precision_mode'"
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
        self._profiles = [self._ranges(given) for given in recipe.profiles]

    @property
    def choices(self) -> object:
        """All that decides the plan, but for the files, TensorRT and the GPU."""
        return self._profiles, self._recipe.precision, self._recipe.workspace_bytes

    def build(self) -> Any:
        config = self._builder.create_builder_config()
        if self._recipe.precision == "FP32":
            config.clear_flag(trt.BuilderFlag.TF32)
        else:
            config.set_flag(getattr(trt.BuilderFlag, self._recipe.precision))
        if self._recipe.workspace_bytes:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, self._recipe.workspace_bytes)
        for ranges in filter(None, self._profiles):
            profile = self._builder.create_optimization_profile()
            for name, one in ranges.items():
                is_shape = self._inputs[name].is_shape_tensor
                bound = profile.set_shape_input if is_shape else profile.set_shape
                bound(name, one.least, one.best, one.most)
            config.add_optimization_profile(profile)
        plan = self._builder.build_serialized_network(self._network, config)
        if plan is None:
            raise LoadError(f"TensorRT cannot build {self._path}: {LOGGER.take_errors()}")
        return plan

    def _ranges(self, given: tuple[Shapes, ...]) -> dict[str, Range]:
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

    def _range(self, tensor: Any, given: tuple[Shapes, ...]) -> Range:
        name, recipe = tensor.name, self._recipe
        dims = list(tensor.shape)
        if tensor.is_shape_tensor:
            dims = [-1] * (dims[0] if dims else 1)
        elif len(configured := recipe.configured.get(name, ())) == len(dims):
            dims = [size if size >= 0 else configured[axis] for axis, size in enumerate(dims)]
        least, best, most = (shapes.get(name) for shapes in given)
        if most is None:
            has_rows = dims[0] < 0 and recipe.most_rows and not tensor.is_shape_tensor
            most = (recipe.most_rows, *dims[1:]) if has_rows else tuple(dims)
            if -1 in most:
                example = "x".join(str(size if size >= 0 else 64) for size in most)
                raise LoadError(
                    f"input {name!r} has variable sizes, {dims}, and TensorRT needs their limits; "
                    f"add the parameter 'max_shapes', with a value such as '{name}:{example}'"
                )
        least = least or tuple(size if size >= 0 else 1 for size in dims)
        found = Range(least, best or most, most)
        is_sound = len(least) == len(most) == len(dims) and found.holds(found.best)
        if not is_sound or any(
            size >= 0 and not size == low == high
            for size, low, high in zip(dims, least, most, strict=True)
        ):
            raise LoadError(
                f"input {name!r} has the sizes {dims}, but its {', '.join(BOUNDS)} are "
                f"{list(least)}, {list(found.best)}, {list(most)}; each must fit those sizes, "
                "and be no smaller than the one before"
            )
        return found
