"""One worker, as the server sees it, from its fork to its end."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import socket
from typing import Any

from pyruntime import _core
from pyruntime.repository.process import Process
from pyruntime.repository.runtime import Runtime
from pyruntime.worker import control

log = logging.getLogger("pyruntime")

_LONGEST_REPLY = 64 << 20


class WorkerError(Exception):
    """A worker could not load its model."""


class Worker:
    def __init__(
        self,
        engine: _core.Engine,
        link: _core.WorkerLink,
        process: Process,
        streams: tuple[asyncio.StreamReader, asyncio.StreamWriter],
    ) -> None:
        self._engine = engine
        self._link = link
        self._process = process
        self._replies, self._orders = streams
        process.ending.add_done_callback(self._on_end)

    @classmethod
    async def start(cls, runtime: Runtime, start: control.Start) -> Worker:
        # Shielded, because once the fork is asked for, somebody has to look after the process.
        forking = asyncio.ensure_future(cls._fork(runtime))
        try:
            worker = await asyncio.shield(forking)
        except asyncio.CancelledError:
            with contextlib.suppress(OSError, _core.Error):
                (await forking).kill()
            raise
        except (OSError, _core.Error) as error:
            raise WorkerError(f"cannot start a worker: {error.args[-1]}") from None
        worker._orders.write(control.encode(start))
        return worker

    @classmethod
    async def _fork(cls, runtime: Runtime) -> Worker:
        with contextlib.suppress(ConnectionError):  # a template that died is started again
            return await cls._fork_once(runtime)
        return await cls._fork_once(runtime)

    @classmethod
    async def _fork_once(cls, runtime: Runtime) -> Worker:
        link = runtime.engine.open_link()
        fds = link.take_worker_fds()
        try:
            ours, theirs = socket.socketpair()
            with theirs:
                await runtime.template.fork([theirs.fileno(), *fds])
            replies, orders = await asyncio.open_unix_connection(sock=ours, limit=_LONGEST_REPLY)
            if not (pid := await replies.readline()):
                orders.close()
                raise ConnectionError("the template process ended")
            return cls(runtime.engine, link, runtime.watch(int(pid)), (replies, orders))
        except OSError:
            runtime.engine.close_link(link, "did not start")
            raise
        finally:
            for fd in fds:
                os.close(fd)

    async def complete(self, config: dict[str, Any]) -> dict[str, Any]:
        return (await self._ask(control.Order(action="complete", config=config)))["config"]

    async def load(self, config: dict[str, Any], scheduler: _core.Scheduler) -> None:
        """Load the model, and start taking the scheduler's jobs."""
        await self._ask(control.Order(action="load", config=config))
        self._orders.close()
        self._link.serve(scheduler, self._process.pid, self._on_corrupt)
        self._engine.turn()

    async def _ask(self, order: control.Order) -> control.Reply:
        if not self._orders.is_closing():
            self._orders.write(control.encode(order))
        try:
            line = await self._replies.readline()
        except ConnectionError:
            line = b""
        reply: control.Reply = json.loads(line) if line.endswith(b"\n") else {}
        if "error" in reply:
            raise WorkerError(reply["error"])
        if not line.endswith(b"\n") or self._process.ending.done():
            raise WorkerError(f"its worker {await self.wait()} while loading")
        return reply

    async def wait(self) -> str:
        """Wait for the process to end, and say how it did."""
        return await asyncio.shield(self._process.ending)

    def stop(self) -> None:
        """Have a loaded worker finish its jobs, unload its model and exit."""
        self._link.stop()
        self._engine.turn()

    def kill(self) -> None:
        self._process.kill()

    def _on_corrupt(self, problem: str) -> None:
        log.error("killing worker %d, because %s", self._process.pid, problem)
        self.kill()

    def _on_end(self, ending: asyncio.Future[str]) -> None:
        self._orders.close()
        self._engine.close_link(self._link, ending.result())
