"""Places a model's `instance_group` on the CPU and GPUs, and runs a worker for each."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pyruntime import _core
from pyruntime.common.tasks import all_or_none, cancel_all, spawn
from pyruntime.config import execution_timeout
from pyruntime.config.errors import as_utf8, at
from pyruntime.config.read import to_dict
from pyruntime.config.schema import ModelConfig
from pyruntime.config.validation import fill_defaults
from pyruntime.ipc.control import Start
from pyruntime.supervisor.restarts import Health, keep_alive
from pyruntime.supervisor.runtime import Runtime
from pyruntime.supervisor.worker import HangLimit, Worker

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


@dataclass(eq=False)
class Instances:
    """Starts and stops the workers behind one scheduler."""

    _runtime: Runtime
    _start: Start  # every worker's first message, apart from its instance's name and device
    _environment: str  # the model's EXECUTION_ENV_PATH, if it has one
    # Says, before a restart, where the files that the first workers loaded are now.
    _find_folder: Callable[[], Awaitable[Path]]

    def __post_init__(self) -> None:
        self.workers: dict[int, Worker] = {}  # the latest to have loaded, for each instance
        self._hang_limit = HangLimit()
        self._restarters: dict[int, asyncio.Task[None]] = {}

    async def start_worker(self, placement: InstancePlacement) -> Worker:
        """A process that has not loaded the model yet."""
        start = self._start.copy()
        start["instance_name"], start["device"] = placement
        return await Worker.start(self._runtime, start, self._environment)

    def placements(self, config: ModelConfig) -> list[InstancePlacement]:
        """The instances that always run."""
        return placements(config)

    async def load(
        self, config: ModelConfig, scheduler: _core.Scheduler, first: Worker | None = None
    ) -> None:
        """`first` is the first instance's worker, if it has started. A failure stops them all."""
        self._config, self._scheduler = config, scheduler
        self.health = Health(instances=len(self.placements(config)))

        async def add(index: int, placement: InstancePlacement) -> None:
            await self._load(index, placement, None if index else first)
            self._keep_alive(index, placement)

        try:
            await all_or_none(add(*one) for one in enumerate(self.placements(config)))
        except BaseException:
            await self.stop()
            raise

    async def stop(self) -> None:
        await cancel_all(list(self._restarters.values()))
        workers = self._all_workers()
        for worker in workers:
            worker.stop()
        for worker in workers:
            await worker.wait()
        if self._restarters:
            self._give_up("it has been unloaded")
        self._restarters.clear()  # a cancelled task refers to its worker, and to this object
        self.workers.clear()

    def memory_bytes(self) -> int:
        return sum(worker.process.heap_bytes() for worker in self.workers.values())

    def _all_workers(self) -> list[Worker]:
        return list(self.workers.values())

    async def _load(
        self, index: int, placement: InstancePlacement, worker: Worker | None = None
    ) -> Worker:
        worker = worker or await self.start_worker(placement)
        try:
            await worker.load(to_dict(self._config), self._scheduler)
        except BaseException:
            worker.kill()
            raise
        if seconds := execution_timeout.seconds_in(self._config):
            worker.limit_executions(seconds)
        worker.limit_hangs(self._hang_limit, least_s=seconds or 0)
        self.workers[index] = worker
        self.health.running += 1
        return worker

    def _keep_alive(self, index: int, placement: InstancePlacement) -> None:
        worker, restart = self.workers[index], partial(self._restart, index, placement)
        restarting = keep_alive(placement.name, worker, self.health, restart, self._give_up)
        self._restarters[index] = spawn(restarting, self._runtime.restarters)

    async def _restart(self, index: int, placement: InstancePlacement) -> Worker:
        self._start["model_folder"] = str(await self._find_folder())
        return await self._load(index, placement)

    def _give_up(self, reason: str) -> None:
        self._scheduler.give_up(as_utf8(reason))
        self._runtime.engine.run_pass()
