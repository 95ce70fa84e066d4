"""A worker process that runs instances on threads, and the server's handle on each of those.

`worker/threads.py` is the other side. Each thread has its own link and control socket, so to the
core it is a worker like any other.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from typing import Any

from pyruntime import _core
from pyruntime.common.tasks import spawn
from pyruntime.ipc import control
from pyruntime.supervisor.control_socket import ControlSocket, WorkerRequests
from pyruntime.supervisor.launch import connect, fork_process, new_link, started
from pyruntime.supervisor.process import Process
from pyruntime.supervisor.runtime import Runtime
from pyruntime.supervisor.worker import Worker

_TIME_TO_DIE_S = 5
_TIME_TO_LEAVE_S = 30  # for the other models of a process that is to be killed


class ThreadWorker(Worker):
    host: Host
    model_key: int

    async def load(self, config: dict[str, Any], scheduler: _core.Scheduler) -> None:
        self._link.report_core_demand()
        await super().load(config, scheduler)
        self._control.notify("serve")

    def kill(self) -> None:
        """A thread cannot be killed, but it leaves when it finds its socket closed."""
        if self._requests.is_loading:
            self._end("was not wanted")
        else:
            self.stop()

    def kill_as_hung(self, how: str) -> None:
        self.host.kill_for(self, how)

    async def _see_out(self) -> None:
        """A spare thread may take as long as its batch does. `InstanceThreads` limits an unload."""
        await self._requests.has_unloaded.wait()
        self._end("has stopped")


class Host:
    """The process starts with its first thread, and is killed once its last one has ended."""

    def __init__(self, runtime: Runtime) -> None:
        self.has_crashed = False
        self._runtime = runtime
        self._process: Process | None = None
        self._requests: socket.socket
        self._threads: list[int] = []  # each one's `model_key`, from when it is asked for
        self._workers: set[ThreadWorker] = set()
        self._starting = asyncio.Lock()
        self._killing: set[asyncio.Task[None]] = set()
        # By `model_key`, what asks each model that is serving here to move to another process.
        self.evictions: dict[int, Callable[[], None]] = {}

    async def start_thread(self, start: control.ThreadStart) -> ThreadWorker:
        """One that has not loaded its model yet. Raises WorkerError."""
        return await started(self._start_thread(start), ThreadWorker.kill)

    async def _start_thread(self, start: control.ThreadStart) -> ThreadWorker:
        self._threads.append(key := start["model_key"])
        try:
            async with self._starting:
                process = self._process = self._process or await self._fork(start)
                with new_link(self._runtime) as (link, fds):
                    connected, thread_id = await self._connect(process, fds)
                    worker = ThreadWorker(self._runtime, start, link, process, connected, thread_id)
        except BaseException:
            self._on_thread_end(key)
            raise
        worker.host, worker.model_key = self, key
        self._workers.add(worker)
        worker.ending.add_done_callback(lambda _: self._workers.remove(worker))
        worker.ending.add_done_callback(lambda _: self._on_thread_end(key))
        return worker

    def kill_for(self, hung: ThreadWorker, how: str) -> None:
        """A thread cannot be killed alone, so the other models first move out."""
        others = [one.ending for one in self._workers if one.model_key != hung.model_key]
        for key, evict in list(self.evictions.items()):
            if key != hung.model_key:
                evict()

        async def kill() -> None:
            if others:
                await asyncio.wait(others, timeout=_TIME_TO_LEAVE_S)
            if not hung.ending.done():
                hung.process.kill(how)

        spawn(kill(), self._killing)

    async def _connect(self, process: Process, fds: list[int]) -> tuple[socket.socket, int]:
        async def send(control_fd: int) -> None:
            socket.send_fds(self._requests, [b"t"], [control_fd, *fds])

        try:
            return await connect(send, "its thread")
        except ConnectionError:
            # A dying process closes its sockets first. Callers must find `has_crashed` set.
            await asyncio.wait([process.ending], timeout=_TIME_TO_DIE_S)
            raise

    async def _fork(self, start: control.Start) -> Process:
        runtime = self._runtime
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            ours.setblocking(False)
            theirs.setblocking(True)  # whatever default timeout the program has set
            try:
                process, connected = await fork_process(
                    runtime, runtime.fork_server, [theirs.fileno()]
                )
            except BaseException:
                ours.close()
                raise
        requests = WorkerRequests(runtime, start, process.pid)
        own_control = ControlSocket(connected, requests, process.kill_as_corrupt)
        own_control.notify("host", **start)

        def close(ending: asyncio.Future[str]) -> None:
            self.has_crashed |= self.runs(process)
            own_control.close(ending.result())
            ours.close()

        process.ending.add_done_callback(close)
        self._requests = ours
        return process

    def _on_thread_end(self, key: int) -> None:
        self._threads.remove(key)
        if not self._threads and self._process:
            self._process.kill()
            self._process = None

    @property
    def model_count(self) -> int:
        return len(set(self._threads))

    def runs(self, process: Process) -> bool:
        """If not, that process has ended or is about to."""
        return process is self._process
