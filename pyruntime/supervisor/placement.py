"""Turns a model's `instance_group` into instances, each on the CPU or on one GPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import NamedTuple

from pyruntime.config.errors import at
from pyruntime.config.schema import ModelConfig
from pyruntime.config.validation import fill_defaults
from pyruntime.supervisor.runtime import Runtime

_AUTO_GPU_BACKENDS = ("python", "onnxruntime", "pytorch")


class InstancePlacement(NamedTuple):
    name: str
    gpu: int | None


def configs_to_try(
    written: ModelConfig, auto_groups: Mapping[int, int], gpu_count: int, auto_uses_gpus: bool
) -> list[ModelConfig]:
    """Copies of the configuration with each group's GPUs spelt out, the preferred one first.

    `auto_groups` has the count of each KIND_AUTO group, by index. With `auto_uses_gpus`, that kind
    means every GPU for the backends where it does in Triton. The CPU comes second, because the
    model or its packages may be unable to use a GPU.
    """
    configs = [deepcopy(written)]
    needs_gpu = written.backend == "tensorrt"
    tries_gpu = needs_gpu or (auto_uses_gpus and written.backend in _AUTO_GPU_BACKENDS)
    if gpu_count and auto_groups and tries_gpu:
        on_gpus = deepcopy(written)
        for index, count in auto_groups.items():
            group = on_gpus.instance_group[index]
            group.kind, group.count = group.KIND_GPU, count
        fill_defaults(on_gpus)
        configs = [on_gpus] if needs_gpu else [on_gpus, *configs]
    for config in configs:
        for group in config.instance_group:
            if group.kind == group.KIND_GPU and not group.gpus:
                group.gpus.extend(range(gpu_count))
    return configs


def placements(config: ModelConfig) -> list[InstancePlacement]:
    """A group has `count` instances on each of its GPUs."""
    return [
        InstancePlacement(f"{group.name}_{number}", gpu)
        for group in config.instance_group
        for number, gpu in enumerate((list(group.gpus) or [None]) * group.count)
    ]


def missing_gpus(config: ModelConfig, runtime: Runtime) -> Iterator[str]:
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
