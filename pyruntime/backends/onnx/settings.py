"""Reads the options of an ONNX Runtime session from a model's configuration."""

from __future__ import annotations

from pathlib import Path

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.parameters import (
    default_threads,
    read_bool,
    read_thread_count,
    string_parameters,
)

_MODEL_FILE = "model.onnx"
_GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_SESSION_ENTRIES = (
    "session.intra_op.allow_spinning",
    "session.use_device_allocator_for_initializers",
)
_RUN_ENTRIES = ("memory.enable_memory_arena_shrinkage",)
_GRAPH_OPTIONS = {"enable_cuda_graph", "trt_cuda_graph_enable"}
_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}


class OnnxSettings:
    def __init__(self, config: Config, instance: Instance) -> None:
        given = string_parameters(config)
        level = config.get("optimization", {}).get("graph", {}).get("level", 0)
        threads = default_threads(config)
        self.path = _model_path(instance.version_folder, config["default_model_filename"])
        self.graph_level = _GRAPH_LEVELS.get(level, "ORT_ENABLE_ALL")
        self.parallel = read_bool(given, "execution_mode", default=False)
        self.intra_op_threads = read_thread_count(given, "intra_op_thread_count", default=threads)
        self.inter_op_threads = read_thread_count(given, "inter_op_thread_count", default=threads)
        self.mem_arena = read_bool(given, "enable_mem_arena", default=True)
        self.mem_pattern = read_bool(given, "enable_mem_pattern", default=True)
        self.op_libraries = config.get("model_operations", {}).get("op_library_filename", [])
        self.session_entries = {key: given[key] for key in _SESSION_ENTRIES if key in given}
        self.run_entries = {key: given[key] for key in _RUN_ENTRIES if key in given}
        self.gpu_providers = _gpu_providers(config, instance.device)


def _gpu_providers(config: Config, device: int | None) -> dict[str, dict[str, str]]:
    """Each execution provider's options, in the order in which the providers are offered nodes."""
    if device is None:
        return {}
    accelerators = config.get("optimization", {}).get("execution_accelerators", {})
    given = {
        one["name"]: one["parameters"] for one in accelerators.get("gpu_execution_accelerator", ())
    }
    if unknown := given.keys() - {"tensorrt", "cuda"}:
        raise LoadError(
            f"gpu_execution_accelerator is {min(unknown)!r}; it must be 'tensorrt' or 'cuda'"
        )
    providers = {}
    if "tensorrt" in given:
        providers["TensorrtExecutionProvider"] = _tensorrt_options(given["tensorrt"])
    providers["CUDAExecutionProvider"] = given.get("cuda", {})
    for options in providers.values():
        for key in options.keys() & _GRAPH_OPTIONS:
            if read_bool(options, key, default=False):
                raise LoadError(
                    f"parameter {key!r} needs tensors at fixed addresses; "
                    "for CUDA graphs, use the tensorrt backend"
                )
    return {name: options | {"device_id": str(device)} for name, options in providers.items()}


def _tensorrt_options(given: dict[str, str]) -> dict[str, str]:
    """From Triton's spelling to ONNX Runtime's, which takes no "1" or "on" for a boolean."""
    options = {_TENSORRT_NAMES.get(key, key): value for key, value in given.items()}
    precision = options.pop("precision_mode", "FP32")
    if precision in ("FP16", "INT8"):
        options[f"trt_{precision.lower()}_enable"] = "true"
    elif precision != "FP32":
        raise LoadError(f"parameter 'precision_mode' is {precision!r}; use FP32, FP16 or INT8")
    return {
        key: str(read_bool(options, key, default=False)) if key.endswith("_enable") else value
        for key, value in options.items()
    }


def _model_path(version_folder: Path, filename: str) -> Path:
    path = version_folder / (filename or _MODEL_FILE)
    if path.is_dir():
        path /= _MODEL_FILE
    if not path.is_file():
        raise LoadError(f"found no {path}; put the model there, or set default_model_filename")
    return path
