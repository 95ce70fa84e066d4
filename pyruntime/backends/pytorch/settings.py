"""Reads PyTorch's options from a model's configuration, and finds the model's file."""

from __future__ import annotations

from pathlib import Path

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.parameters import (
    default_threads,
    json_object,
    read_bool,
    read_thread_count,
    string_parameters,
)

_MODEL_FILES = ("model.pt", "model.pt2", "model.py")
_COMPILE = "TORCH_COMPILE_OPTIONAL_PARAMETERS"
# For each parameter, the function of torch._C that sets it.
_JIT_SWITCHES = {
    "ENABLE_JIT_EXECUTOR": "_jit_set_profiling_executor",
    "ENABLE_JIT_PROFILING": "_jit_set_profiling_mode",
    "ENABLE_TENSOR_FUSER": "_jit_set_texpr_fuser_enabled",
}


class PyTorchSettings:
    def __init__(self, config: Config, instance: Instance) -> None:
        given = string_parameters(config)

        def threads(key: str, synonym: str) -> int:
            return read_thread_count(given, key, read_thread_count(given, synonym, default=0))

        self.path = _model_path(instance.version_folder, config)
        # Triton's Python runtime passes tensors in the configuration's order, whatever their names.
        self.ignores_names = self.path.suffix == ".py" or config["runtime"] == "model.py"
        self.jit_switches = {
            setter: read_bool(given, key, default=True)
            for key, setter in _JIT_SWITCHES.items()
            if key in given
        }
        optimizes = not read_bool(given, "DISABLE_OPTIMIZED_EXECUTION", default=False)
        self.jit_switches["_set_graph_executor_optimize"] = optimizes
        self.inference_mode = read_bool(given, "INFERENCE_MODE", default=True)
        self.intra_op_threads = threads("INTRA_OP_THREAD_COUNT", "NUM_THREADS")
        self.inter_op_threads = threads("INTER_OP_THREAD_COUNT", "NUM_INTEROP_THREADS")
        self.max_threads = default_threads(config)  # applies where those two are 0
        self.compile_options = json_object(_COMPILE, given[_COMPILE]) if _COMPILE in given else None
        self.device = instance.device
        # With KIND_MODEL, the weights stay on the device that they were saved from.
        self.places_itself = instance.group(config)["kind"] == "KIND_MODEL"
        self.uses_cudnn = not read_bool(given, "DISABLE_CUDNN", default=False)


def _model_path(version_folder: Path, config: Config) -> Path:
    names = [config["default_model_filename"]]
    if names[0] == _MODEL_FILES[0]:  # which `backend: "pytorch"` implies, whatever the file is
        # Beside a model.py that the runtime asks for, model.pt holds only the weights.
        names = sorted(_MODEL_FILES, key=lambda name: name != config["runtime"])
    for name in names:
        if (version_folder / name).is_file():
            return Path(version_folder, name)
    raise LoadError(
        f"found no {version_folder / names[0]}; put the model there, or set default_model_filename"
    )
