"""Opens an ONNX Runtime session with a model's settings, and reads the model's signature."""

import functools
import logging
from pathlib import Path
from typing import Any

import onnxruntime

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.parameters import Parameters, default_threads
from pyruntime.backends.common.signature import ModelSignature, TensorInfo
from pyruntime.backends.onnx.session_pool import SessionPool, can_pool, new_session

log = logging.getLogger(__name__)

_LOG_ERRORS = 3
_LOG_FATAL = 4

# A thread that spins takes a core from the pipeline's other steps. One that a model allows to spin
# still stops when its run ends.
_QUIET_THREADS = {
    "session.intra_op.allow_spinning": "0",
    "session.inter_op.allow_spinning": "0",
    "session.force_spinning_stop": "1",
}

_LONGEST_SPIN_US = "500"  # enough to outlast an operator that runs on one thread

_MODEL_FILE = "model.onnx"
_GRAPH_LEVELS = {-1: "ORT_ENABLE_BASIC", 1: "ORT_ENABLE_EXTENDED", 2: "ORT_DISABLE_ALL"}
_SESSION_ENTRIES = (
    "session.intra_op.allow_spinning",
    "session.use_device_allocator_for_initializers",
)
_ARENA_SHRINKAGE = "memory.enable_memory_arena_shrinkage"
_GRAPH_OPTIONS = {"enable_cuda_graph", "trt_cuda_graph_enable"}
_TENSORRT_NAMES = {
    "max_workspace_size_bytes": "trt_max_workspace_size",
    "int8_calibration_table_name": "trt_int8_calibration_table_name",
    "int8_use_native_calibration_table": "trt_int8_use_native_calibration_table",
}


class Session:
    def __init__(self, config: Config, instance: Instance) -> None:
        path, scratch = _model_path(config, instance), instance.scratch_folder
        self.pool: SessionPool | None = None  # without one, `native` does every run
        if instance.divides_cores and scratch and can_pool(path, scratch):
            self.pool = SessionPool(functools.partial(_session_options, config), scratch)
            try:
                self.signature = _signature(self.pool.optimize(path))
                self.native = self.pool.open_single_threaded()
            except Exception as error:  # if the model is at fault, the plain load says so
                log.debug("model %r gets a single session: %s", instance.model_name, error)
                self.pool.remove_files()  # they may have filled the disk
                self.pool = None
        if not self.pool:
            self.native = _open(path, config, instance.device)
            self.signature = _signature(self.native)
        self.run_options = onnxruntime.RunOptions()
        self.run_options.log_severity_level = _LOG_FATAL  # a run's error goes to its client
        if (shrinkage := Parameters.of(config).get(_ARENA_SHRINKAGE)) is not None:
            self.run_options.add_run_config_entry(_ARENA_SHRINKAGE, shrinkage)


def _open(path: Path, config: Config, device: int | None) -> Any:
    options = _session_options(config)
    gpu_providers = _gpu_providers(config, device)
    if gpu_providers and hasattr(onnxruntime, "preload_dlls"):  # since 1.21
        onnxruntime.preload_dlls()  # finds the CUDA that pip installed
    providers = [*gpu_providers.items(), "CPUExecutionProvider"]
    try:
        for library in config.get("model_operations", {}).get("op_library_filename", ()):
            options.register_custom_ops_library(library)
        native = new_session(path, options, providers)
    except Exception as error:  # ONNX Runtime's errors have no other base in common
        raise LoadError(f"ONNX Runtime cannot load {path}: {error}") from None
    if failed := gpu_providers.keys() - native.get_providers():
        raise LoadError(
            f"ONNX Runtime could not start its {min(failed)}, and has logged why; "
            "check its options, and that the versions of CUDA and cuDNN that it needs are here"
        )
    native.disable_fallback()  # or a run that fails on the GPU moves the model to the CPU
    return native


def session_key(config: Config, instance: Instance) -> object:
    """Those of a session's settings that may change as the server completes a configuration."""
    return _model_path(config, instance), _thread_counts(config)


def _signature(native: Any) -> ModelSignature:
    return ModelSignature(
        _tensor_infos(native.get_inputs()),
        _tensor_infos(native.get_overridable_initializers(), optional=True),
        _tensor_infos(native.get_outputs()),
    )


def _tensor_infos(arguments: list[Any], optional: bool = False) -> dict[str, TensorInfo]:
    infos = {}
    for one in arguments:
        is_optional = optional or one.type.startswith("optional")
        infos[one.name] = TensorInfo(one.name, one.type, tuple(one.shape), is_optional)
    return infos


def _thread_counts(config: Config) -> list[int]:
    given, default = Parameters.of(config), default_threads(config)
    return [given.thread_count(f"{pool}_op_thread_count", default) for pool in ("intra", "inter")]


def _session_options(config: Config, threads: int = 0, spins: bool = False) -> Any:
    """The last two arguments are for a model that leaves its threads to the server."""
    given = Parameters.of(config)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS
    level = config.get("optimization", {}).get("graph", {}).get("level", 0)
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, _GRAPH_LEVELS.get(level, "ORT_ENABLE_ALL")
    )
    if given.boolean("execution_mode", default=False):
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.intra_op_num_threads, options.inter_op_num_threads = _thread_counts(config)
    options.enable_cpu_mem_arena = given.boolean("enable_mem_arena", default=True)
    options.enable_mem_pattern = given.boolean("enable_mem_pattern", default=True)
    entries = {key: given[key] for key in _SESSION_ENTRIES if key in given}
    if threads:
        options.intra_op_num_threads = threads
        entries["session.intra_op.allow_spinning"] = str(int(spins))
    if spins:
        entries["session.intra_op.spin_duration_us"] = _LONGEST_SPIN_US  # older versions ignore it
    for key, value in (_QUIET_THREADS | entries).items():
        options.add_session_config_entry(key, value)
    return options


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
            if Parameters(options).boolean(key, default=False):
                raise LoadError(
                    f"parameter {key!r} needs tensors at fixed addresses; "
                    "for CUDA graphs, use the tensorrt backend"
                )
    if missing := providers.keys() - onnxruntime.get_available_providers():
        raise LoadError(
            f"this instance is for a GPU, but onnxruntime {onnxruntime.__version__} has no "
            f"{min(missing)}; install onnxruntime-gpu in its place, or use KIND_CPU"
        )
    return {name: options | {"device_id": str(device)} for name, options in providers.items()}


def _tensorrt_options(given: dict[str, str]) -> dict[str, str]:
    """From Triton's spelling to ONNX Runtime's, which takes no "1" or "on" for a boolean."""
    options = Parameters({_TENSORRT_NAMES.get(key, key): value for key, value in given.items()})
    precision = options.pop("precision_mode", "FP32")
    if precision in ("FP16", "INT8"):
        options[f"trt_{precision.lower()}_enable"] = "true"
    elif precision != "FP32":
        raise LoadError(f"parameter 'precision_mode' is {precision!r}; use FP32, FP16 or INT8")
    return {
        key: str(options.boolean(key, default=False)) if key.endswith("_enable") else value
        for key, value in options.items()
    }


def _model_path(config: Config, instance: Instance) -> Path:
    path = instance.version_folder / (config["default_model_filename"] or _MODEL_FILE)
    if path.is_dir():
        path /= _MODEL_FILE
    if not path.is_file():
        raise LoadError(f"found no {path}; put the model there, or set default_model_filename")
    return path
