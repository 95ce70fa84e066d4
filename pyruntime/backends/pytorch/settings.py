"""What a model's configuration asks of PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyruntime.backends.base import Config, Instance, LoadError
from pyruntime.backends.common.model_settings import json_object
from pyruntime.backends.common.parameters import default_threads, given_in, switch, thread_count

_MODEL_FILES = ("model.pt", "model.pt2", "model.py")
_COMPILE = "TORCH_COMPILE_OPTIONAL_PARAMETERS"
# The functions of torch._C that set them.
_JIT_SWITCHES = {
    "ENABLE_JIT_EXECUTOR": "_jit_set_profiling_executor",
    "ENABLE_JIT_PROFILING": "_jit_set_profiling_mode",
    "ENABLE_TENSOR_FUSER": "_jit_set_texpr_fuser_enabled",
}


@dataclass(frozen=True)
class Settings:
    path: Path
    ignores_names: bool  # as Triton's Python runtime does: tensors go in the configuration's order
    inference_mode: bool
    intra_op_threads: int  # 0 is PyTorch's choice, up to `most_threads`
    inter_op_threads: int  # likewise
    most_threads: int
    jit_switches: dict[str, bool]  # by the function of torch._C that sets each
    compile_options: dict[str, Any] | None
    device: int | None
    places_itself: bool  # KIND_MODEL: the weights stay where they were saved
    uses_cudnn: bool

    @classmethod
    def of(cls, config: Config, instance: Instance) -> Settings:
        given = given_in(config)
        path = _model_path(instance.version_folder, config)
        switches = {
            setter: switch(given, key, default=True)
            for key, setter in _JIT_SWITCHES.items()
            if key in given
        }
        is_plain = switch(given, "DISABLE_OPTIMIZED_EXECUTION", default=False)

        def threads(key: str, synonym: str) -> int:
            return thread_count(given, key, default=thread_count(given, synonym, default=0))

        return cls(
            path=path,
            ignores_names=path.suffix == ".py" or config["runtime"] == "model.py",
            inference_mode=switch(given, "INFERENCE_MODE", default=True),
            intra_op_threads=threads("INTRA_OP_THREAD_COUNT", "NUM_THREADS"),
            inter_op_threads=threads("INTER_OP_THREAD_COUNT", "NUM_INTEROP_THREADS"),
            most_threads=default_threads(config),
            jit_switches=switches | {"_set_graph_executor_optimize": not is_plain},
            compile_options=json_object(_COMPILE, given[_COMPILE]) if _COMPILE in given else None,
            device=instance.device,
            places_itself=instance.group(config)["kind"] == "KIND_MODEL",
            uses_cudnn=not switch(given, "DISABLE_CUDNN", default=False),
        )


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
