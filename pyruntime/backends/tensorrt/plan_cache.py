"""Opens a model's engine: from its own plan, or from a cached plan built from its ONNX file."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import hashlib
import logging
import os
from collections.abc import Iterator
from pathlib import Path

import cupy
import tensorrt as trt

from pyruntime.backends.base import LoadError
from pyruntime.backends.tensorrt.engine import LOGGER, Engine, UnreadablePlan
from pyruntime.backends.tensorrt.plan_builder import PlanBuilder
from pyruntime.backends.tensorrt.settings import TensorRTSettings

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20


def open_engine(settings: TensorRTSettings, device: int, opened: Engine | None) -> Engine:
    """Returns `opened` itself if it was loaded from the same plan."""
    cupy.cuda.Device(device).use()
    _load_plugins(settings.plugins)
    gpu = cupy.cuda.runtime.getDeviceProperties(device)
    capability = f"{gpu['major']}.{gpu['minor']}"
    path = settings.path(capability)
    if path.suffix != ".onnx":
        if opened and opened.source == str(path):
            return opened
        return Engine(str(path), path.read_bytes(), settings.allows_host_code)

    builder = PlanBuilder(path, settings.build_options)
    facts = trt.__version__, gpu["name"], capability, path.name, builder.cache_key
    files = [one for one in sorted(path.parent.rglob("*")) if one.is_file()]  # weights may be apart
    cached = _cache_folder() / f"{_digest(repr(facts), files, settings.plugins)}.plan"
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


def _load_plugins(libraries: list[str]) -> None:
    trt.init_libnvinfer_plugins(LOGGER, "")
    for library in libraries:
        try:
            ctypes.CDLL(library)  # a plugin registers itself as it is loaded
        except OSError as error:
            raise LoadError(f"cannot load the op_library_filename {library!r}: {error}") from None


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pyruntime", "tensorrt")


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
