"""What the native and grpcio transports share: running the calls that Python serves."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from pyruntime import _core
from pyruntime._core import Code
from pyruntime.common.tasks import spawn
from pyruntime.frontends.grpc.methods import MethodCall, Methods

_Result = TypeVar("_Result")


class GrpcTransport:
    """Python's side of a session. csrc/frontend/grpc/call.h says when each method is called.

    The session reads `guard`, `forward_pattern` and `regions` when it is created.
    """

    regions: _core.SharedRegions | None
    _session: _core.GrpcSession | _core.GrpcioSession

    def __init__(self, methods: Methods) -> None:
        self.guard = methods.guard
        self.forward_pattern = methods.forward_pattern
        self._methods = methods
        self._calls: dict[int, tuple[MethodCall, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def on_open(self, stream: int, path: str, model: str) -> bool:
        if not self._methods.serves(path):
            return False
        call = MethodCall(self._session, stream, model, self.regions)
        work = partial(self._methods.serve, path, call)
        task = self._start(stream, work, lambda *_: self._session.end(stream, Code.OK, ""))
        self._calls[stream] = call, task
        return True

    def on_message(self, stream: int, message: bytes | None) -> None:
        call, _ = self._calls[stream]
        call.messages.put_nowait(message)

    def on_close(self, stream: int) -> None:
        _, task = self._calls.pop(stream)
        task.cancel()

    def forwards(self, name: str) -> bool:
        # A parameter is text, and the value of a name that ends in -bin is not.
        pattern = self.forward_pattern
        return pattern is not None and not name.endswith("-bin") and bool(pattern.search(name))

    def drain(self) -> None:
        self._methods.draining.set()
        self._session.drain()

    def close_session(self) -> None:
        self._session.close()
        self._calls.clear()
        for task in self._tasks:
            task.cancel()

    def _start(
        self,
        stream: int,
        work: Callable[[], Awaitable[_Result]],
        then: Callable[[int, _Result], None],
    ) -> asyncio.Task[None]:
        """Runs `work` for a call once the session has returned, and ends the call if it fails."""

        async def run() -> None:
            try:
                then(stream, await work())
            except _core.Error as error:
                self._session.end(stream, *error.args)
            except MemoryError:
                problem = "the server has no memory for this call"
                self._session.end(stream, Code.UNAVAILABLE, problem)

        return spawn(run(), self._tasks)
