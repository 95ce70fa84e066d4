"""The workers of one version of a model: starting them, replacing the dead, and stopping them."""

from __future__ import annotations

import asyncio
import functools
import importlib.metadata
import logging
import time
from collections.abc import Iterator

from pyruntime import _core
from pyruntime.config import execution_timeout
from pyruntime.config.check import finish_config
from pyruntime.config.errors import (
    ConfigError,
    DeferredCheck,
    as_utf8,
    at,
    choices,
    closest,
    refuse,
)
from pyruntime.config.read import from_dict, to_dict
from pyruntime.config.schema import ModelConfig
from pyruntime.options import RepositoryOptions
from pyruntime.repository import lowering
from pyruntime.repository.catalog import Version
from pyruntime.repository.model_spec import ModelSpec, copy_of
from pyruntime.repository.runtime import Runtime
from pyruntime.repository.sources.snapshots import Snapshot
from pyruntime.repository.tasks import all_or_none, off_loop
from pyruntime.supervisor import environments
from pyruntime.supervisor.hang_limit import HangLimit
from pyruntime.supervisor.placement import InstancePlacement, placements, seats
from pyruntime.supervisor.worker import Worker, WorkerError
from pyruntime.worker import control

log = logging.getLogger("pyruntime")

_DEFAULT_MAX_BATCH_SIZE = 4  # Triton's
_FIRST_PAUSE_S = 0.1
_LONGEST_PAUSE_S = 5.0
_STEADY_AFTER_S = 10.0  # a worker that lived this long is replaced at once


class Instances:
    version: Version  # once loaded
    _scheduler: _core.Scheduler

    def __init__(
        self,
        runtime: Runtime,
        options: RepositoryOptions,
        draft: ModelSpec,
        number: int,
        snapshot: Snapshot,
    ) -> None:
        self.snapshot = snapshot
        self._runtime = runtime
        self._options = options
        self._draft = draft
        self._name = draft.name
        self._folder = draft.files.folder
        self._number = number
        config = copy_of(draft.config)
        self._backend = config.backend
        self._environment = environments.named_by(config)
        refuse(self._folder, backend_problems(self._backend))
        self._serving: set[Worker] = set()
        self._hang_limit = HangLimit()
        self._keepers: list[asyncio.Task[None]] = []

    async def load(self) -> None:
        *preferred, last = placements(self._draft, self._runtime, self._options.auto_uses_gpus)
        for config in preferred:
            try:
                return await self._load_as(config)
            except WorkerError as error:
                log.warning(
                    "model %r did not load on a GPU, so KIND_AUTO now tries the CPU; KIND_CPU "
                    "would skip the attempt: %s",
                    self._name,
                    error,
                )
            await self.unload()
            self._serving.clear()
        return await self._load_as(last)

    async def _load_as(self, config: ModelConfig) -> None:
        """Complete the configuration on a first worker, then load every instance."""
        began = time.monotonic()
        first = await self._start(seats(config)[0])
        try:
            if self._options.completes_configs:
                config = from_dict(await first.complete(to_dict(config)))
            finish_config(config, self._folder)
            self._scheduler = await lowering.scheduler(
                self._runtime.engine, config, self._number, self._folder
            )
            self.version = Version(config, self._scheduler)
            seat, *others = seats(config)
            await all_or_none([self._add(seat, first), *(self._add(seat) for seat in others)])
        except BaseException:
            if first not in self._serving:
                first.kill()
            raise
        if all(worker.takes_device_inputs for worker in self._serving):
            self._scheduler.take_device_tensors()
        self.version.load_seconds = time.monotonic() - began
        self.version.memory_bytes = sum(worker.heap_bytes() for worker in self._serving)

    async def unload(self) -> None:
        for keeper in self._keepers:
            keeper.cancel()
        await asyncio.gather(*self._keepers, return_exceptions=True)
        for worker in self._serving:
            worker.stop()
        for worker in self._serving:
            await worker.wait()
        if self._keepers:
            self._give_up("it has been unloaded")
        self._keepers.clear()  # a cancelled task refers to its worker, and to this

    def _backend_class(self) -> str:
        return installed_backends()[self._backend]

    async def _find_files(self) -> None:
        """Have the next workers load what the first ones did. Raises ConfigError and OSError."""
        self._folder = await off_loop(self.snapshot.folder)

    async def _start(self, seat: InstancePlacement) -> Worker:
        sizes = self._options.default_max_batch_sizes
        start = control.Start(
            backend=self._backend_class(),
            model_name=self._name,
            version=self._number,
            model_folder=str(self._folder),
            instance_name=seat.name,
            default_max_batch_size=sizes.get(self._backend, sizes.get("", _DEFAULT_MAX_BATCH_SIZE)),
            device=seat.gpu,
        )
        return await Worker.start(self._runtime, start, self._environment)

    async def _add(self, seat: InstancePlacement, worker: Worker | None = None) -> None:
        self.version.own_health.instances += 1
        worker = await self._load(worker or await self._start(seat))
        keeper = asyncio.create_task(self._keep_alive(seat, worker))
        self._keepers.append(keeper)
        self._runtime.keepers.add(keeper)
        keeper.add_done_callback(self._runtime.keepers.remove)

    async def _load(self, worker: Worker) -> Worker:
        try:
            await worker.load(to_dict(self.version.config), self._scheduler)
        except BaseException:
            worker.kill()
            raise
        if seconds := execution_timeout.seconds_in(self.version.config):
            worker.limit_executions(seconds)
        worker.limit_hangs(self._hang_limit, least_s=seconds or 0)
        self._serving.add(worker)
        self.version.own_health.running += 1
        return worker

    async def _keep_alive(self, seat: InstancePlacement, worker: Worker) -> None:
        health, pause = self.version.own_health, 0.0
        while True:
            born = time.monotonic()
            ending = await worker.wait()
            self._serving.remove(worker)
            health.running -= 1
            log.error("worker %r %s; starting another", seat.name, ending)
            health.outage = outage = as_utf8(f"worker {seat.name!r} {ending}")
            if time.monotonic() - born > _STEADY_AFTER_S:
                pause = 0.0
            while True:
                await asyncio.sleep(pause)
                pause = min(max(2 * pause, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
                try:
                    await self._find_files()
                    worker = await self._load(await self._start(seat))
                    break
                except (ConfigError, OSError, WorkerError) as error:
                    log.error("worker %r did not restart: %s", seat.name, error)
                    health.outage = as_utf8(f"{outage}, and did not restart: {error}")
                    self._give_up(f"its worker {ending}, and did not restart: {error}")
            health.restarts += 1

    def _give_up(self, reason: str) -> None:
        self._scheduler.give_up(as_utf8(reason))
        self._runtime.engine.run_pass()


@functools.cache
def installed_backends() -> dict[str, str]:
    entries = importlib.metadata.entry_points(group="pyruntime.backends")
    return {entry.name: entry.value for entry in entries}


def backend_problems(name: str) -> Iterator[str]:
    if name and name not in installed_backends():
        installed_backends.cache_clear()  # it may have been installed since
    installed = installed_backends()
    if name and name not in installed:
        is_misspelt = closest(name, installed, likeness=0.8)
        problem = f"there is no backend {name!r} in pyruntime; {choices(name, installed)}"
        yield at(problem, "backend", excuse=None if is_misspelt else DeferredCheck.MACHINE)
