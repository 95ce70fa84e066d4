"""Opens a model's engine: from its own plan, or from one built from its ONNX file and cached."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cupy
import tensorrt as trt

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.arrays import Shapes
from pyruntime.backends.common.model_tensors import model_inputs, with_sequence_tensors
from pyruntime.backends.common.parameters import Parameters
from pyruntime.backends.tensorrt.engine import LOGGER, Engine, ShapeRange, UnreadablePlan

log = logging.getLogger(__name__)

_BOUNDS = ("min_shapes", "opt_shapes", "max_shapes")
_PLAN_FILE, _ONNX_FILE = "model.plan", "model.onnx"
_SHAPE = re.compile(r"\s*(.+):\s*(\d+(?:x\d+)*)\s*", re.ASCII)
_CHUNK_BYTES = 1 << 20


class TensorRTSettings:
    def __init__(self, config: Config, instance: Instance) -> None:
        given = Parameters.of(config)
        inputs = model_inputs(with_sequence_tensors(config))
        default_rows = 0 if config["input"] else instance.default_max_batch_size
        self.folder = instance.version_folder
        self.filename = config["default_model_filename"] or _PLAN_FILE
        self.filenames_by_capability = config["cc_model_filenames"]
        self.plugins = config.get("model_operations", {}).get("op_library_filename", [])
        self.allows_host_code = given.boolean("version_compatible", default=False)
        # The rest are for building a plan from an ONNX file.
        self.profiles = _profiles(given)  # for each profile, the shapes given for each of _BOUNDS
        self.configured_shapes = {tensor["name"]: tuple(tensor["shape"]) for tensor in inputs}
        self.max_rows = config["max_batch_size"] or default_rows  # 0 if there is no batch axis
        self.precision = given.get("precision_mode", "TF32").upper()
        self.workspace_bytes = int(given.get("max_workspace_size_bytes", 0))  # 0: TensorRT's choice

    def path(self, capability: str) -> Path:
        """The plan or ONNX file to use on a GPU of this compute capability, such as "9.0"."""
        name = self.filenames_by_capability.get(capability, self.filename)
        for one in (name, _ONNX_FILE) if name == _PLAN_FILE else (name,):
            if (self.folder / one).is_file():
                return self.folder / one
        raise LoadError(
            f"found no {self.folder / name}; put the plan there, or a {_ONNX_FILE} to build it "
            "from, or set default_model_filename"
        )


def _profiles(given: dict[str, str]) -> list[tuple[Shapes, ...]]:
    texts = {key: given[key].split(";") for key in _BOUNDS if key in given}
    counts = {key: len(parts) for key, parts in texts.items()}
    if len(set(counts.values())) > 1:
        raise LoadError(f"the parameters must list equally many profiles, but they have {counts}")
    return [
        tuple(_shapes(key, texts[key][index]) if key in texts else {} for key in _BOUNDS)
        for index in range(max(counts.values(), default=1))
    ]


def _shapes(key: str, text: str) -> Shapes:
    shapes = {}
    for part in filter(str.strip, text.split(",")):
        if not (match := _SHAPE.fullmatch(part)):
            raise LoadError(
                f"parameter {key!r} has {part.strip()!r}; it must be like 'image:8x3x224x224', "
                "with ',' between inputs and ';' between profiles"
            )
        shapes[match[1].strip("'")] = tuple(map(int, match[2].split("x")))  # trtexec's quotes
    return shapes


def open_engine(settings: TensorRTSettings, device: int, opened: Engine | None) -> Engine:
    """Returns `opened` itself if it was loaded from the same plan."""
    cupy.cuda.Device(device).use()
    trt.init_libnvinfer_plugins(LOGGER, "")
    for library in settings.plugins:
        try:
            ctypes.CDLL(library)  # a plugin registers itself as it is loaded
        except OSError as error:
            raise LoadError(f"cannot load the op_library_filename {library!r}: {error}") from None
    gpu = cupy.cuda.runtime.getDeviceProperties(device)
    capability = f"{gpu['major']}.{gpu['minor']}"
    path = settings.path(capability)
    if path.suffix != ".onnx":
        if opened and opened.source == str(path):
            return opened
        return Engine(str(path), path.read_bytes(), settings.allows_host_code)

    builder = _PlanBuilder(path, settings)
    facts = trt.__version__, gpu["name"], capability, path.name, builder.cache_key
    files = [one for one in sorted(path.parent.rglob("*")) if one.is_file()]  # weights may be apart
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    cached = (
        Path(home, "pyruntime", "tensorrt")
        / f"{_digest(repr(facts), files, settings.plugins)}.plan"
    )
    if opened and opened.source == str(cached):
        return opened
    with _build_lock(cached):
        try:
            return Engine(str(cached), cached.read_bytes(), allows_host_code=False)
        except UnreadablePlan as error:
            log.warning("building %s again: %s", path, error)
        except OSError:
            log.info("building a plan from %s, which can take minutes", path)
        plan = builder.build()
        try:
            partial = cached.with_suffix(".partial")
            partial.write_bytes(plan)
            partial.replace(cached)
        except OSError as error:
            log.warning("cannot keep the plan of %s (%s); set XDG_CACHE_HOME", path, error)
    return Engine(str(cached), plan, allows_host_code=False)


def _digest(facts: str, files: list[Path], plugins: list[str]) -> str:
    digest = hashlib.sha256(repr((facts, plugins)).encode())
    for path in files + [path for path in map(Path, plugins) if path.is_file()]:
        digest.update(repr((path.name, path.stat().st_size)).encode())
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    return digest.hexdigest()


@contextlib.contextmanager
def _build_lock(cached: Path) -> Iterator[None]:
    """So that one instance builds, and the others wait for its plan."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # a cache that is read-only can still be read
            cached.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(cached.with_suffix(".lock").open("w")), fcntl.LOCK_EX)
        yield


class _PlanBuilder:
    """Parses an ONNX file and works out its inputs' ranges, which is quick. `build` is slow."""

    def __init__(self, path: Path, settings: TensorRTSettings) -> None:
        self._path = path
        self._settings = settings
        if settings.precision != "FP32" and not hasattr(trt.BuilderFlag, settings.precision):
            raise LoadError(
                f"TensorRT {trt.__version__} takes each layer's precision from the file; "
                f"export the model in {settings.precision}, "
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
        self._profiles = [self._ranges(given) for given in settings.profiles]
        # What determines the plan, apart from the files, TensorRT's version and the GPU.
        self.cache_key = self._profiles, settings.precision, settings.workspace_bytes

    def build(self) -> Any:
        precision, workspace_bytes = self._settings.precision, self._settings.workspace_bytes
        config = self._builder.create_builder_config()
        if precision == "FP32":
            config.clear_flag(trt.BuilderFlag.TF32)
        else:
            config.set_flag(getattr(trt.BuilderFlag, precision))
        if workspace_bytes:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_bytes)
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
        for key, shapes in zip(_BOUNDS, given, strict=True):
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
        name, settings = tensor.name, self._settings
        dims = list(tensor.shape)
        if tensor.is_shape_tensor:
            dims = [-1] * (dims[0] if dims else 1)
        elif len(configured := settings.configured_shapes.get(name, ())) == len(dims):
            dims = [size if size >= 0 else configured[axis] for axis, size in enumerate(dims)]
        min_shape, opt_shape, max_shape = (shapes.get(name) for shapes in given)
        if max_shape is None:
            has_rows = dims[0] < 0 and settings.max_rows and not tensor.is_shape_tensor
            max_shape = (settings.max_rows, *dims[1:]) if has_rows else tuple(dims)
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
                f"input {name!r} has the sizes {dims}, but its {', '.join(_BOUNDS)} are "
                f"{list(min_shape)}, {list(found.opt_shape)}, {list(max_shape)}; "
                "each must fit those sizes, and be no smaller than the one before"
            )
        return found
