"""What all of a server's models share: the native engine on the event loop, and the processes."""

from __future__ import annotations

import asyncio
import logging
import os
import resource
import signal
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import Context, ContextVar
from functools import partial
from typing import Protocol

from pyruntime import _core
from pyruntime.common.affinity import unpin
from pyruntime.common.cgroups import usable_cores
from pyruntime.ipc import shared_counters
from pyruntime.supervisor.environments import Environments
from pyruntime.supervisor.model_metrics import ModelMetrics
from pyruntime.supervisor.process import ForkServer, Process
from pyruntime.supervisor.readiness import Readiness
from pyruntime.worker import cleanup

log = logging.getLogger("pyruntime")

_open: set[Runtime] = set()

# In a `ModelControl` call that a model makes while it is itself loading, that model's name.
loading_caller: ContextVar[str | None] = ContextVar("loading_caller", default=None)


def share_log_level() -> None:
    """Tell workers which records the server's loggers now drop, so that they send none."""
    level = logging.getLogger("pyruntime.model").getEffectiveLevel()
    for runtime in tuple(_open):  # embedded servers open and close on threads of their own
        runtime.cells[shared_counters.LOG_LEVEL] = level


class ModelControl(Protocol):
    """What models may ask of the repository. Both raise `_core.Error`."""

    async def load_model(
        self, name: str, config: str | None, files: Mapping[str, bytes] | None
    ) -> None: ...

    async def unload_model(self, name: str, dependents: bool) -> None: ...


class Runtime:
    model_control: ModelControl  # set by the repository, before it starts any worker
    # Set by `gpus.open_gpus`.
    gpu_count = 0
    gpu_absence = ""  # why there is none

    def __init__(self, pool_bytes: int, exit_timeout_s: int = 0, owns_process: bool = True) -> None:
        self.exit_timeout_s = exit_timeout_s
        self.owns_process = owns_process  # an embedded server changes nothing that is process-wide
        if owns_process:  # each worker takes several descriptors, and the usual limit is 1,024
            _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        # First, as it is the likeliest to fail.
        self.engine = _core.Engine(pool_bytes, lambda text: log.warning("%s", text))
        self._cleanup = cleanup.Register()
        self.fork_server = ForkServer(owns_process, register=self._cleanup)
        self.environments = Environments(owns_process)
        self.cores = usable_cores()
        self.added_threads = 0  # by all `InstanceThreads`, beyond each one's first
        self.processes: set[Process] = set()
        self.restarters: set[asyncio.Task[None]] = set()  # the tasks that may start workers
        self.shared_counters_fd = shared_counters.create()
        self.cells = shared_counters.cells_of(self.shared_counters_fd)
        self.model_metrics = ModelMetrics(self.cells)
        _open.add(self)
        share_log_level()
        self.readiness = Readiness(self.engine)
        self._loop = asyncio.get_running_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(initializer=unpin))
        self._loop.add_reader(self.engine.doorbell_fd, self.engine.on_doorbell)
        self._loop.add_reader(self.engine.timer_fd, self.engine.on_timer)
        self._loop.add_reader(self.engine.bulk_fd, self.engine.on_bulk_done)
        defer = partial(self._loop.call_soon, self.engine.on_deferred, context=Context())
        self.engine.defer_with(defer)
        # Polling would take the GIL from an embedding program, or use up a container's CPU limit.
        if owns_process and 1 < usable_cores() == len(os.sched_getaffinity(0)):
            self.engine.allow_polling()

    async def drained(self, model: _core.Model, counts_calls: bool = True) -> None:
        """Waits until the model has no backlog and, if `counts_calls`, no open call."""
        while model.backlog or (counts_calls and model.open_calls):
            event = asyncio.Event()
            self.engine.when_drained(model, counts_calls, event.set)
            await event.wait()

    def watch(self, pid: int, fork_server: ForkServer) -> Process:
        try:
            process = Process(pid, fork_server)
        except OSError:  # descriptors are short, and it must not go on unwatched
            os.kill(pid, signal.SIGKILL)
            raise
        self.processes.add(process)
        self._cleanup.note(one.pid for one in self.processes)
        process.ending.add_done_callback(lambda _: self._forget(process))
        return process

    def _forget(self, process: Process) -> None:
        self.processes.remove(process)
        self._cleanup.note(one.pid for one in self.processes)

    async def close(self) -> None:
        """Kill whatever still runs."""
        for restarter in self.restarters:
            restarter.cancel()
        # The fork server goes last. It may have to reap, or to clean up if this is cut short.
        await self._end_processes()
        await self.environments.close()
        self.fork_server.close()
        await self._end_processes()  # those that were being forked
        self._cleanup.close()
        self.engine.defer_with(None)
        self._loop.remove_reader(self.engine.doorbell_fd)
        self._loop.remove_reader(self.engine.timer_fd)
        self._loop.remove_reader(self.engine.bulk_fd)
        _open.remove(self)
        os.close(self.shared_counters_fd)

    async def _end_processes(self) -> None:
        for process in self.processes:
            process.kill()
        if self.processes:
            await asyncio.wait([process.ending for process in self.processes])
