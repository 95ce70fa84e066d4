"""Which of a model's instances run on which GPU."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from pyruntime.config.check import fill_defaults
from pyruntime.config.errors import at, refuse
from pyruntime.config.schema import ModelConfig
from pyruntime.repository.model_spec import ModelSpec, copy_of
from pyruntime.repository.runtime import Runtime

_AUTO_GPU_BACKENDS = ("python", "onnxruntime", "pytorch")


class InstancePlacement(NamedTuple):
    name: str
    gpu: int | None


def placements(draft: ModelSpec, runtime: Runtime, auto_uses_gpus: bool) -> list[ModelConfig]:
    """The configurations to try, in order, with each group's GPUs spelt out. Raises ConfigError.

    With `auto_uses_gpus`, KIND_AUTO means every GPU for the backends where it does in Triton. The
    CPU comes second, because the model or its packages may be unable to use them.
    """
    configs = [copy_of(draft.config)]
    refuse(draft.files.folder, _missing_gpus(configs[0], runtime))
    needs_gpu = configs[0].backend == "tensorrt"
    tries_gpu = needs_gpu or (auto_uses_gpus and configs[0].backend in _AUTO_GPU_BACKENDS)
    if runtime.gpu_count and draft.auto_groups and tries_gpu:
        on_gpus = copy_of(draft.config)
        for index, count in draft.auto_groups.items():
            group = on_gpus.instance_group[index]
            group.kind, group.count = group.KIND_GPU, count
        fill_defaults(on_gpus)
        configs = [on_gpus] if needs_gpu else [on_gpus, *configs]
    for config in configs:
        for group in config.instance_group:
            if group.kind == group.KIND_GPU and not group.gpus:
                group.gpus.extend(range(runtime.gpu_count))
    return configs


def seats(config: ModelConfig) -> list[InstancePlacement]:
    """A group has `count` instances on each of its GPUs."""
    return [
        InstancePlacement(f"{group.name}_{number}", gpu)
        for group in config.instance_group
        for number, gpu in enumerate((list(group.gpus) or [None]) * group.count)
    ]


def _missing_gpus(config: ModelConfig, runtime: Runtime) -> Iterator[str]:
    for index, group in enumerate(config.instance_group):
        if group.kind != group.KIND_GPU:
            continue
        if not runtime.gpu_count:
            problem = (
                f"instance group {group.name!r} has kind KIND_GPU but no GPUs are available: "
                f"{runtime.gpu_absence}; use KIND_CPU or KIND_AUTO, without gpus"
            )
            yield at(problem, "instance_group", index)
        elif missing := [gpu for gpu in group.gpus if gpu >= runtime.gpu_count]:
            problem = (
                f"instance group {group.name!r} specifies invalid or unsupported gpu id "
                f"{missing[0]}; this machine's are 0 to {runtime.gpu_count - 1}"
            )
            yield at(problem, "instance_group", index, "gpus")
