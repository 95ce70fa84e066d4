"""What a model's configuration asks of its ONNX Runtime session."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass
from pathlib import Path

from pyruntime.backends.base import Config, Instance, LoadError

_MODEL_FILE = "model.onnx"
_GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_SWITCHES = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}
_SESSION_ENTRIES = ("session.use_device_allocator_for_initializers",)
_RUN_ENTRIES = ("memory.enable_memory_arena_shrinkage",)
PARAMETERS = (
    "intra_op_thread_count",
    "inter_op_thread_count",
    "execution_mode",
    "enable_mem_arena",
    "enable_mem_pattern",
    *_SESSION_ENTRIES,
    *_RUN_ENTRIES,
)


@dataclass(frozen=True)
class Settings:
    path: Path
    graph_level: str  # a member of onnxruntime.GraphOptimizationLevel
    parallel: bool
    intra_op_threads: int
    inter_op_threads: int
    mem_arena: bool
    mem_pattern: bool
    op_libraries: list[str]
    session_entries: dict[str, str]
    run_entries: dict[str, str]

    @classmethod
    def of(cls, config: Config, instance: Instance) -> Settings:
        given = {key: value["string_value"] for key, value in config["parameters"].items()}
        level = config.get("optimization", {}).get("graph", {}).get("level", 0)
        threads = _default_threads(sum(group["count"] for group in config["instance_group"]))
        return cls(
            path=_model_path(instance.version_folder, config["default_model_filename"]),
            graph_level=_GRAPH_LEVELS.get(level, "ORT_ENABLE_ALL"),
            parallel=_switch(given, "execution_mode", default=False),
            intra_op_threads=_thread_count(given, "intra_op_thread_count", default=threads),
            inter_op_threads=_thread_count(given, "inter_op_thread_count", default=threads),
            mem_arena=_switch(given, "enable_mem_arena", default=True),
            mem_pattern=_switch(given, "enable_mem_pattern", default=True),
            op_libraries=config.get("model_operations", {}).get("op_library_filename", []),
            session_entries={key: given[key] for key in _SESSION_ENTRIES if key in given},
            run_entries={key: given[key] for key in _RUN_ENTRIES if key in given},
        )


def usable_cores(quota_file: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """The cores that this process may run on, or its container's CPU limit if that is fewer."""
    cores = len(os.sched_getaffinity(0))
    try:
        quota, period = quota_file.read_text().split()
    except OSError:
        return cores
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def _default_threads(instances: int) -> int:
    """Up to two threads to a core over all instances.

    A model has two instances by default, and a lone request should still get every core.
    """
    return max(1, 2 * usable_cores() // max(2, instances))


def _model_path(version_folder: Path, filename: str) -> Path:
    path = version_folder / (filename or _MODEL_FILE)
    if path.is_dir():
        path /= _MODEL_FILE
    if not path.is_file():
        raise LoadError(f"found no {path}; put the model there, or set default_model_filename")
    return path


def _switch(given: dict[str, str], key: str, default: bool) -> bool:
    if key not in given:
        return default
    try:
        return _SWITCHES[given[key].lower()]
    except KeyError:
        raise LoadError(f"parameter {key!r} is {given[key]!r}; it must be 0 or 1") from None


def _thread_count(given: dict[str, str], key: str, default: int) -> int:
    try:
        count = int(given.get(key, 0))
    except ValueError:
        raise LoadError(
            f"parameter {key!r} is {given[key]!r}; it must be a whole number, or 0 for the default"
        ) from None
    return count if count > 0 else default
