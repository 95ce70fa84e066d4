"""Runs a model on as many threads of one process as its load calls for, up to one for each core.

The first thread loads the model, and is restarted like any worker. More start while requests queue,
and stop once they are not needed. So an idle model has one, however many cores there are. A quick
model whose requests queue also leaves a process that it shares with others.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from pyruntime import _core
from pyruntime.common.tasks import cancel_all, resolve, spawn
from pyruntime.config.errors import ConfigError
from pyruntime.config.read import to_dict
from pyruntime.config.schema import ModelConfig
from pyruntime.ipc.control import ThreadStart
from pyruntime.supervisor.hosts import Host, ThreadWorker
from pyruntime.supervisor.instances import InstancePlacement, Instances
from pyruntime.supervisor.launch import WorkerError
from pyruntime.supervisor.worker import Worker, seconds_to_unload

log = logging.getLogger("pyruntime")

# Each request needs the GIL for a while. With less work than this for each thread, they would
# mostly wait for one another.
_WORK_PER_THREAD_S = 40e-6
# Under load, a model whose requests take less is slowed by sharing the GIL with other models.
_LEAST_SHARED_WORK_S = 1e-3
_MEASURING_S = 0.02  # before threads are added
# One interruption can make quick requests seem slow for that long, so such a result is confirmed.
_CLEARLY_SLOW_S = 2e-3
_CONFIRMING_S = 0.2
_REVIEW_S = 30.0  # how often a model that has added some gives up those that it does not need
_MOST_ADDED_PER_CORE = 8  # over all models, since each thread takes descriptors and an arena

_model_keys = itertools.count()


class ScratchFolder(Protocol):
    """The folder is removed once nothing refers to this."""

    @property
    def folder(self) -> Path: ...


class _Work(NamedTuple):
    """A model's successful work so far."""

    requests: int
    batches: int
    request_ns: int  # each request counts its whole batch's time

    @classmethod
    def of(cls, model: _core.Model) -> _Work:
        counted = model.statistics
        return cls(counted.compute_infer.count, counted.execution_count, counted.compute_infer.ns)

    def since(self, before: _Work) -> tuple[int, float]:
        """How many requests there have been, and about how many seconds they took together."""
        requests, batches, ns = (now - then for now, then in zip(self, before, strict=True))
        return requests, ns / 1e9 / requests * batches if requests > 0 else 0.0


@dataclass(eq=False)
class InstanceThreads(Instances):
    _host: Host | None  # for the first load. After a crash, the model gets a process to itself.
    _new_scratch: Callable[[], ScratchFolder]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._key = next(_model_keys)
        self._scratch: ScratchFolder | None = None
        self._following: list[asyncio.Task[None]] = []  # the tasks that add threads or move it
        self._first_host: Host | None = None  # the only one that it may share
        self._may_move = True
        self._added: list[ThreadWorker] = []

    async def start_worker(self, placement: InstancePlacement) -> Worker:
        host, self._host = self._host or Host(self._runtime), None
        self._scratch = None
        with contextlib.suppress(OSError):  # a backend can do without
            self._scratch = self._new_scratch()
        return await host.start_thread(self._message(placement.name, self._scratch))

    def placements(self, config: ModelConfig) -> list[InstancePlacement]:
        return super().placements(config)[:1]

    async def load(
        self, config: ModelConfig, scheduler: _core.Scheduler, first: Worker | None = None
    ) -> None:
        await super().load(config, scheduler, first)
        self._first_host = self._first.host
        self._first_host.evictions[self._key] = self._evict
        if self._first.is_thread_safe and self._runtime.cores > 1:
            self._following.append(spawn(self._follow_load(), self._runtime.restarters))

    async def stop(self) -> None:
        if self._first_host:
            self._first_host.evictions.pop(self._key, None)
        seconds = seconds_to_unload(self._runtime)
        limit = asyncio.get_running_loop().call_later(seconds, self._kill_lingering, seconds)
        try:
            await cancel_all(self._following)
            self._following.clear()
            first = self._first if self.workers else None
            await super().stop()
        finally:
            limit.cancel()
        self._scratch = None
        if first and not first.host.runs(first.process):
            await asyncio.shield(first.process.ending)

    def _kill_lingering(self, seconds: float) -> None:
        why = f"it did not unload its model in {seconds} s"
        for worker in self._all_workers():
            if not worker.ending.done():
                log.warning("killing a worker of %r, because %s", self._config.name, why)
                worker.kill_as_hung(f"was killed because {why}")

    def memory_bytes(self) -> int:
        """An equal part of its process's heap, and the weights that it maps from its own files."""
        heap = self._first.process.heap_bytes() // max(1, self._first.host.model_count)
        with contextlib.suppress(OSError):
            files = self._scratch.folder.iterdir() if self._scratch else ()
            return heap + sum(one.stat().st_size for one in files)
        return heap

    def _all_workers(self) -> list[Worker]:
        return [*super()._all_workers(), *self._added]

    @property
    def _first(self) -> ThreadWorker:
        first = self.workers[0]
        assert isinstance(first, ThreadWorker)
        return first

    def _message(self, name: str, scratch: ScratchFolder | None = None) -> ThreadStart:
        start = self._start.copy()
        start["instance_name"] = name
        folder = str(scratch.folder) if scratch else None
        return ThreadStart(**start, model_key=self._key, scratch_folder=folder)

    async def _follow_load(self) -> None:
        while True:
            while not self._added:
                await self._has_backlog(timeout_s=None)
                await self._add_threads()
            before, review_at = _Work.of(self._scheduler), time.monotonic() + _REVIEW_S
            while (left_s := review_at - time.monotonic()) > 0:
                if await self._has_backlog(left_s):
                    await self._add_threads()
            self._drop_threads(before)

    async def _has_backlog(self, timeout_s: float | None) -> bool:
        """Waits until requests queue behind busy threads."""
        backlog: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._scheduler.when_backlogged(lambda: resolve(backlog, None))
        self._runtime.engine.run_pass()
        try:
            await asyncio.wait([backlog], timeout=timeout_s)
        finally:
            self._scheduler.when_backlogged(None)
        return backlog.done()

    async def _measure(self, duration_s: float) -> float:
        """The seconds that each request takes, or zero if the backlog was a passing burst."""
        before = _Work.of(self._scheduler)
        await asyncio.sleep(duration_s)
        requests, seconds = _Work.of(self._scheduler).since(before)
        if not requests:
            return math.inf if self._scheduler.open_calls else 0
        return seconds / requests if seconds >= duration_s / 4 else 0

    async def _add_threads(self) -> None:
        runtime, each_s = self._runtime, await self._measure(_MEASURING_S)
        if 0 < each_s < _CLEARLY_SLOW_S:
            each_s = await self._measure(_CONFIRMING_S)
        if not each_s:
            return
        if each_s < _LEAST_SHARED_WORK_S and self._can_move():
            self._may_move = False
            await self._move_out("is busy and quick")
            return
        useful = each_s / _WORK_PER_THREAD_S
        while (
            len(self._added) + 2 <= min(runtime.cores, useful, self._scheduler.open_calls)
            and runtime.added_threads < _MOST_ADDED_PER_CORE * runtime.cores
            and not self._first.ending.done()
        ):
            try:
                await self._add_thread()
            except WorkerError as error:
                log.warning("model %r got no further thread: %s", self._config.name, error)
                await asyncio.sleep(_REVIEW_S)
                return

    async def _add_thread(self) -> None:
        name = f"{self._config.instance_group[0].name}_{len(self._added) + 1}"
        worker = await self._first.host.start_thread(self._message(name))
        try:
            await worker.load(to_dict(self._config), self._scheduler)
        except BaseException:
            worker.kill()
            raise
        worker.limit_hangs(self._hang_limit, least_s=0)
        self._track(worker)
        if worker.process is not self._first.process:  # the model has moved meanwhile
            worker.stop()

    def _can_move(self) -> bool:
        return self._may_move and self._first.host.model_count > 1 and not self._first.ending.done()

    def _evict(self) -> None:
        if self._can_move():
            self._may_move = False
            moving = self._move_out("shared a process with a model that hung")
            self._following.append(spawn(moving, self._runtime.restarters))

    async def _move_out(self, why: str) -> None:
        """Loads the model in a process of its own, and serves on in the shared one meanwhile."""
        old, scratch, (placement,) = self._first, self._scratch, self.placements(self._config)
        self._restarters[0].cancel()
        try:
            await self._restart(0, placement)
        except (ConfigError, OSError, WorkerError) as error:
            log.warning("model %r stays in a shared process: %s", self._config.name, error)
            self._scratch = scratch
        else:
            log.info("model %r %s, so it now has its own process", self._config.name, why)
            self.health.running -= 1
            self._track(old)
            for worker in self._added:
                worker.stop()
        self._keep_alive(0, placement)

    def _track(self, worker: ThreadWorker) -> None:
        self._added.append(worker)
        self._count(1)

        def forget(_: object) -> None:
            self._added.remove(worker)
            self._count(-1)

        worker.ending.add_done_callback(forget)

    def _count(self, change: int) -> None:
        self.health.instances += change
        self.health.running += change
        self._runtime.added_threads += change

    def _drop_threads(self, before: _Work) -> None:
        """Keeps twice as many as were busy on average."""
        requests, seconds = _Work.of(self._scheduler).since(before)
        needed = max(math.ceil(2 * seconds / _REVIEW_S), self._scheduler.open_calls)
        useful = int(seconds / requests / _WORK_PER_THREAD_S) if requests else needed
        for worker in self._added[max(1, min(needed, useful)) - 1 :]:
            worker.stop()
