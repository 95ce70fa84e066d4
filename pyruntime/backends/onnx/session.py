"""Opens an ONNX Runtime session with a model's settings, and reads the model's signature."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import onnxruntime

from pyruntime.backends.base import LoadError
from pyruntime.backends.common.signature import ModelSignature, TensorInfo
from pyruntime.backends.onnx.settings import OnnxSettings

_LOG_ERRORS = 3
_LOG_FATAL = 4

# A thread that spins takes a core from the pipeline's other steps. One that a model allows to spin
# still stops when its run ends.
_QUIET_THREADS = {
    "session.intra_op.allow_spinning": "0",
    "session.inter_op.allow_spinning": "0",
    "session.force_spinning_stop": "1",
}


class Session:
    def __init__(self, settings: OnnxSettings) -> None:
        self.settings = settings
        _load_gpu_libraries(settings.gpu_providers)
        providers = [*settings.gpu_providers.items(), "CPUExecutionProvider"]
        try:
            self.native = onnxruntime.InferenceSession(
                settings.path, _session_options(settings), providers
            )
        except Exception as error:  # ONNX Runtime's errors have no other base in common
            raise LoadError(f"ONNX Runtime cannot load {settings.path}: {error}") from None
        if failed := settings.gpu_providers.keys() - self.native.get_providers():
            raise LoadError(
                f"ONNX Runtime could not start its {min(failed)}, and has logged why; "
                "check its options, and that the versions of CUDA and cuDNN that it needs are here"
            )
        self.native.disable_fallback()  # or a run that fails on the GPU moves the model to the CPU
        self.signature = ModelSignature(
            _tensor_infos(self.native.get_inputs()),
            _tensor_infos(self.native.get_overridable_initializers(), optional=True),
            _tensor_infos(self.native.get_outputs()),
        )
        self.run_options = onnxruntime.RunOptions()
        self.run_options.log_severity_level = _LOG_FATAL  # a run's error goes to its client
        for key, value in settings.run_entries.items():
            self.run_options.add_run_config_entry(key, value)


def _tensor_infos(arguments: list[Any], optional: bool = False) -> dict[str, TensorInfo]:
    ports = {}
    for one in arguments:
        is_optional = optional or one.type.startswith("optional")
        ports[one.name] = TensorInfo(one.name, one.type, tuple(one.shape), is_optional)
    return ports


def _load_gpu_libraries(gpu_providers: Collection[str]) -> None:
    if not gpu_providers:
        return
    if missing := set(gpu_providers) - set(onnxruntime.get_available_providers()):
        raise LoadError(
            f"this instance is for a GPU, but onnxruntime {onnxruntime.__version__} has no "
            f"{min(missing)}; install onnxruntime-gpu in its place, or use KIND_CPU"
        )
    if hasattr(onnxruntime, "preload_dlls"):  # since 1.21; it finds the CUDA that pip installed
        onnxruntime.preload_dlls()


def _session_options(settings: OnnxSettings) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_ERRORS
    options.graph_optimization_level = getattr(
        onnxruntime.GraphOptimizationLevel, settings.graph_level
    )
    if settings.parallel:
        options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.intra_op_num_threads = settings.intra_op_threads
    options.inter_op_num_threads = settings.inter_op_threads
    options.enable_cpu_mem_arena = settings.mem_arena
    options.enable_mem_pattern = settings.mem_pattern
    for key, value in (_QUIET_THREADS | settings.session_entries).items():
        options.add_session_config_entry(key, value)
    for library in settings.op_libraries:
        options.register_custom_ops_library(library)
    return options
