"""Starts and stops the workers behind one scheduler: one process for each model instance."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from pyruntime import _core
from pyruntime.common.tasks import all_or_none, spawn
from pyruntime.config import execution_timeout
from pyruntime.config.errors import as_utf8
from pyruntime.config.read import to_dict
from pyruntime.config.schema import ModelConfig
from pyruntime.supervisor.placement import InstancePlacement, placements
from pyruntime.supervisor.restarts import Health, keep_alive
from pyruntime.supervisor.runtime import Runtime
from pyruntime.supervisor.watchdog import HangLimit
from pyruntime.supervisor.worker import Worker
from pyruntime.worker.control import Start


class Instances:
    # All three are set by `load`.
    health: Health
    _config: ModelConfig
    _scheduler: _core.Scheduler

    def __init__(
        self,
        runtime: Runtime,
        start: Start,
        environment: str,
        find_folder: Callable[[], Awaitable[Path]],
    ) -> None:
        """`start` is every worker's first message, apart from its instance's name and device.

        `environment` is the model's EXECUTION_ENV_PATH, if it has one. Before a restart,
        `find_folder` says where the files that the first workers loaded are now.
        """
        self.workers: dict[int, Worker] = {}  # the latest to have loaded, for each instance
        self._runtime = runtime
        self._start = start
        self._environment = environment
        self._find_folder = find_folder
        self._hang_limit = HangLimit()
        self._restarters: list[asyncio.Task[None]] = []

    async def start_worker(self, placement: InstancePlacement) -> Worker:
        """A process that has not loaded the model yet."""
        start = self._start.copy()
        start["instance_name"], start["device"] = placement
        return await Worker.start(self._runtime, start, self._environment)

    async def load(
        self, config: ModelConfig, scheduler: _core.Scheduler, first: Worker | None = None
    ) -> None:
        """`first` is the first instance's worker, if it has started. Call `stop` on a failure."""
        self._config, self._scheduler = config, scheduler
        self.health = Health(instances=len(placements(config)))

        async def add(index: int, placement: InstancePlacement) -> None:
            worker = await self._load(index, placement, None if index else first)
            restart = partial(self._restart, index, placement)
            restarting = keep_alive(placement.name, worker, self.health, restart, self._give_up)
            self._restarters.append(spawn(restarting, self._runtime.restarters))

        await all_or_none(add(*one) for one in enumerate(placements(config)))

    async def stop(self) -> None:
        for restarter in self._restarters:
            restarter.cancel()
        await asyncio.gather(*self._restarters, return_exceptions=True)
        for worker in self.workers.values():
            worker.stop()
        for worker in self.workers.values():
            await worker.wait()
        if self._restarters:
            self._give_up("it has been unloaded")
        self._restarters.clear()  # a cancelled task refers to its worker, and to this object
        self.workers.clear()

    async def _load(
        self, index: int, placement: InstancePlacement, worker: Worker | None = None
    ) -> Worker:
        worker = worker or await self.start_worker(placement)
        try:
            await worker.load(to_dict(self._config), self._scheduler)
        except BaseException:
            worker.process.kill()
            raise
        if seconds := execution_timeout.seconds_in(self._config):
            worker.watchdog.limit_executions(seconds)
        worker.watchdog.limit_hangs(self._hang_limit, least_s=seconds or 0)
        self.workers[index] = worker
        self.health.running += 1
        return worker

    async def _restart(self, index: int, placement: InstancePlacement) -> Worker:
        self._start["model_folder"] = str(await self._find_folder())
        return await self._load(index, placement)

    def _give_up(self, reason: str) -> None:
        self._scheduler.give_up(as_utf8(reason))
        self._runtime.engine.run_pass()
