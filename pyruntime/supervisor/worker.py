"""The server's handle on one worker: forking it, loading its model, and stopping it.

Two watchdogs kill a worker that passes its execution timeout, or hangs on work that nobody waits
for. Both run on timers, so requests pay nothing for them.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import socket
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from pyruntime import _core
from pyruntime.config.execution_timeout import PARAMETER as TIMEOUT
from pyruntime.ipc import control
from pyruntime.supervisor import environments
from pyruntime.supervisor.control_socket import ControlSocket, WorkerRequests, model_log
from pyruntime.supervisor.launch import WorkerError, fork_process, new_link, started
from pyruntime.supervisor.process import ForkServer, Process
from pyruntime.supervisor.readiness import Probe
from pyruntime.supervisor.runtime import Runtime

log = logging.getLogger("pyruntime")

_LEAST_TIME_TO_UNLOAD_S = 30  # however short the exit timeout is
_TIME_TO_EXIT_S = 5  # after unloading, for the model's threads and exit handlers
_FIRST_HANG_LIMIT_S = 300.0
_LONGEST_HANG_LIMIT_S = 3600.0
_CHECKS_PER_HANG_LIMIT = 10  # how many times the watchdog looks within that limit

# Each server's workers, for `_log_once`.
_workers: WeakKeyDictionary[Runtime, WeakSet[Worker]] = WeakKeyDictionary()


class HangLimit:
    """How long a worker may go on with abandoned work. A version's workers share one."""

    seconds = _FIRST_HANG_LIMIT_S


@dataclass(eq=False)
class Worker:
    _runtime: Runtime
    _start: control.Start
    _link: _core.WorkerLink
    process: Process
    _socket: socket.socket
    _thread_id: int  # of the thread that runs its batches

    def __post_init__(self) -> None:
        # These are known once it has loaded.
        self.takes_device_inputs = False
        self.is_thread_safe = False
        self._requests = WorkerRequests(self._runtime, self._start, self.process.pid)
        self._control = ControlSocket(self._socket, self._requests, self.process.kill_as_corrupt)
        self._probe: Probe | None = None
        self._logged_traceback = ""
        self._stopping: asyncio.Task[None] | None = None
        self._loop = asyncio.get_running_loop()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        _workers.setdefault(self._runtime, WeakSet()).add(self)
        self.ending: asyncio.Future[str] = self._loop.create_future()  # describes how it ended
        self.process.ending.add_done_callback(self._on_process_end)
        self._control.notify("start", **self._start)

    @classmethod
    async def start(cls, runtime: Runtime, start: control.Start, environment: str) -> Worker:
        """`environment` is the model's EXECUTION_ENV_PATH, if it has one."""
        if not environment:
            return await cls._start_from(runtime.fork_server, runtime, start)
        try:
            with contextlib.ExitStack() as held:
                using = runtime.environments.using(environment, Path(start["model_folder"]))
                fork_server = await held.enter_context(using).fork_server()
                worker = await cls._start_from(fork_server, runtime, start)
                release = held.pop_all().close
        except (OSError, WorkerError) as error:
            raise WorkerError(f"{environments.PARAMETER} is {environment!r}: {error}") from None
        worker.process.ending.add_done_callback(lambda _: release())
        return worker

    @classmethod
    async def _start_from(
        cls, fork_server: ForkServer, runtime: Runtime, start: control.Start
    ) -> Worker:
        async def fork() -> Worker:
            with new_link(runtime) as (link, fds):
                process, connected = await fork_process(runtime, fork_server, fds)
                return cls(runtime, start, link, process, connected, process.pid)

        return await started(fork(), lambda worker: worker.kill())

    async def complete(self, config: dict[str, Any]) -> dict[str, Any]:
        """Has the backend auto-complete the configuration."""
        return await self._ask("complete", config)

    async def load(self, config: dict[str, Any], scheduler: _core.Scheduler) -> None:
        """Load the model, and start taking the scheduler's batches."""
        reply = await self._ask("load", config)
        self.takes_device_inputs = reply.get("takes_device_inputs", False)
        self.is_thread_safe = reply.get("is_thread_safe", False)
        if reply.get("checks_readiness"):
            self._probe = Probe(scheduler, partial(self._control.call, "is_ready"))
            self._runtime.readiness.probes.add(self._probe)
        self._requests.is_loading = False
        self._link.serve(scheduler, self._thread_id, self.process.kill_as_corrupt)
        self._runtime.engine.run_pass()

    async def _ask(self, method: str, config: dict[str, Any]) -> dict[str, Any]:
        try:
            result: dict[str, Any] = await self._control.call(method, config=config)
        except control.CallError as error:
            self._log_once(error.traceback)
            raise WorkerError(str(error)) from None
        if self.ending.done() or self.process.ending.done():
            raise WorkerError(_ended_while_loading(await self.wait()))
        return result

    def _log_once(self, traceback: str) -> None:
        """Logs it once for all the instances of the model that are loading together."""
        if traceback and traceback != self._logged_traceback:
            name = self._start["instance_name"]
            model_log.error("[%s] loading raised an exception\n%s", name, traceback)
            for worker in _workers[self._runtime]:
                if worker._start["model_name"] == self._start["model_name"]:
                    worker._logged_traceback = traceback

    def limit_executions(self, seconds: float) -> None:
        """From now on, kill the worker if one batch takes longer than this."""
        if self._link.silent_seconds >= seconds:
            self._runtime.engine.on_doorbell()  # its result may have come while the loop was busy
        if (left := seconds - self._link.silent_seconds) > 0:
            self._timers["execution"] = self._loop.call_later(left, self.limit_executions, seconds)
        else:
            self.process.kill(f"was killed for passing {TIMEOUT} ({seconds:g})")

    def limit_hangs(self, limit: HangLimit, least_s: float) -> None:
        """From now on, kill the worker if it stays that long at work whose callers have gone."""
        seconds = max(limit.seconds, least_s)
        if self._link.seconds_abandoned() >= seconds:
            self._runtime.engine.on_doorbell()  # likewise
        if self._link.seconds_abandoned() < seconds:
            interval = limit.seconds / _CHECKS_PER_HANG_LIMIT
            self._timers["hang"] = self._loop.call_later(interval, self.limit_hangs, limit, least_s)
        else:
            self.kill_as_hung(
                f"was killed as hung, {seconds:g} s after its last caller had gone (to allow "
                f"longer, set {TIMEOUT})"
            )
            # It may only have been slow, as a model that compiles on its first request is.
            limit.seconds = min(2 * limit.seconds, _LONGEST_HANG_LIMIT_S)

    def kill_as_hung(self, how: str) -> None:
        self.process.kill(how)

    async def wait(self) -> str:
        """Wait for the worker to end, and say how it did."""
        return await asyncio.shield(self.ending)

    def kill(self) -> None:
        """Ends a worker that has not loaded."""
        self.process.kill()

    def stop(self) -> None:
        """Have a loaded worker finish its batches, unload its model and exit."""
        if not self._stopping and not self.ending.done():
            self._link.stop()
            self._runtime.engine.run_pass()
            self._stopping = asyncio.create_task(self._see_out())

    async def _see_out(self) -> None:
        """Kills a worker that has been told to stop, if it lingers."""
        seconds = seconds_to_unload(self._runtime)
        try:
            await asyncio.wait_for(self._requests.has_unloaded.wait(), seconds)
            await asyncio.sleep(_TIME_TO_EXIT_S)
            why = "it has unloaded its model, but did not exit: end its threads in finalize"
        except asyncio.TimeoutError:
            why = f"it did not unload its model in {seconds} s"
        log.warning("killing worker %r, because %s", self._start["instance_name"], why)
        self.process.kill()

    def _on_process_end(self, ending: asyncio.Future[str]) -> None:
        self._end(ending.result())

    def _end(self, how: str) -> None:
        if self.ending.done():
            return
        self.ending.set_result(how)
        self.process.ending.remove_done_callback(self._on_process_end)
        self._control.close(_ended_while_loading(how))
        self._requests.close()
        for timer in self._timers.values():
            timer.cancel()
        if self._stopping:
            self._stopping.cancel()
            self._stopping = None  # a cancelled task refers to this worker
        if self._probe:
            self._runtime.readiness.probes.remove(self._probe)
        self._runtime.engine.close_link(self._link, how)


def seconds_to_unload(runtime: Runtime) -> float:
    return max(runtime.exit_timeout_s, _LEAST_TIME_TO_UNLOAD_S)


def _ended_while_loading(how: str) -> str:
    return f"its worker {how} while loading"
