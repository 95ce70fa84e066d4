"""What a model's configuration asks of its ONNX Runtime session."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.parameters import default_threads, given_in, switch, thread_count

_MODEL_FILE = "model.onnx"
_GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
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
        given = given_in(config)
        level = config.get("optimization", {}).get("graph", {}).get("level", 0)
        threads = default_threads(config)
        return cls(
            path=_model_path(instance.version_folder, config["default_model_filename"]),
            graph_level=_GRAPH_LEVELS.get(level, "ORT_ENABLE_ALL"),
            parallel=switch(given, "execution_mode", default=False),
            intra_op_threads=thread_count(given, "intra_op_thread_count", default=threads),
            inter_op_threads=thread_count(given, "inter_op_thread_count", default=threads),
            mem_arena=switch(given, "enable_mem_arena", default=True),
            mem_pattern=switch(given, "enable_mem_pattern", default=True),
            op_libraries=config.get("model_operations", {}).get("op_library_filename", []),
            session_entries={key: given[key] for key in _SESSION_ENTRIES if key in given},
            run_entries={key: given[key] for key in _RUN_ENTRIES if key in given},
        )


def _model_path(version_folder: Path, filename: str) -> Path:
    path = version_folder / (filename or _MODEL_FILE)
    if path.is_dir():
        path /= _MODEL_FILE
    if not path.is_file():
        raise LoadError(f"found no {path}; put the model there, or set default_model_filename")
    return path
