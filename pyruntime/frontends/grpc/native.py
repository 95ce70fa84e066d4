"""The default gRPC transport: the event loop's sockets around the core's HTTP/2 session."""

from __future__ import annotations

import asyncio
import dataclasses
import random
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from pyruntime import _core
from pyruntime._core import Code
from pyruntime.frontends.grpc import compression
from pyruntime.frontends.grpc.metadata import is_forwarded
from pyruntime.frontends.grpc.methods import Methods
from pyruntime.frontends.listener import Connection, Listener
from pyruntime.frontends.read_fairness import BULK_BYTES
from pyruntime.options import KeepaliveOptions, Options

_Result = TypeVar("_Result")


class GrpcConnection(Connection, asyncio.BufferedProtocol):
    """Python runs once for each read and each write here, however many requests they hold.

    It is the session's host, whose methods csrc/frontend/grpc/transport.h describes.
    """

    _session: _core.GrpcSession
    _shared_buffer: memoryview

    def __init__(
        self, engine: _core.Engine, methods: Methods, options: Options, listener: Listener
    ) -> None:
        super().__init__(listener)
        self._engine = engine
        self._methods = methods
        self.guard = methods.guard  # the session reads these two
        self.keepalive = _with_own_age(options.grpc_keepalive)
        self._forward_pattern = options.grpc_forward_pattern
        self._compression_level = compression.LEVELS.get(options.grpc_compression_level, 0)
        self._is_in_large_frame = False
        self._calls: dict[int, _HostedCall] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._regions = self.clients_regions(self._methods.regions)
        self._session = _core.GrpcSession(
            self._engine,
            self,
            self._forward_pattern is not None,
            self._compression_level != 0,
            self._regions,
        )
        self._shared_buffer = self._session.read_buffer()
        self._engine.run_pass()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._session.close()
        self._calls.clear()
        for task in self._tasks:
            task.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._session.read_buffer() if self._is_in_large_frame else self._shared_buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self.is_finished:
            self.discard_input()
        else:
            self._is_in_large_frame = self._session.receive(nbytes)
        if nbytes > BULK_BYTES:
            self.end_bulk_read()

    def pause_writing(self) -> None:
        self._session.pause_writing()

    def resume_writing(self) -> None:
        self._session.resume_writing()

    def drain(self) -> None:
        self._methods.draining.set()
        self._session.drain()

    def abort(self) -> None:
        self.is_finished = True
        self.transport.abort()

    def on_open(self, stream: int, path: str, model: str) -> bool:
        if not self._methods.serves(path):
            return False
        call = self._calls[stream] = _HostedCall(self._session, stream, model, self._regions)
        work = partial(self._methods.serve, path, call)
        call.task = self._start(stream, work, lambda *_: self._session.end(stream, Code.OK, ""))
        return True

    def on_message(self, stream: int, message: bytes | None) -> None:
        self._calls[stream].messages.put_nowait(message)

    def on_close(self, stream: int) -> None:
        self._calls.pop(stream).task.cancel()

    def inflate(self, stream: int, encoding: str, message: bytes) -> None:
        work = partial(compression.inflate, message, encoding)
        self._start(stream, work, self._session.on_inflated)

    def deflate(self, stream: int, encoding: str, message: bytes) -> None:
        work = partial(compression.deflate, message, encoding, self._compression_level)
        self._start(stream, work, self._session.on_deflated)

    def forwards(self, name: str) -> bool:
        return is_forwarded(self._forward_pattern, name)

    def _start(
        self,
        stream: int,
        work: Callable[[], Awaitable[_Result]],
        then: Callable[[int, _Result], None],
    ) -> asyncio.Task[None]:
        """Works for a call once the session has returned, and ends the call if that fails."""

        async def run() -> None:
            try:
                then(stream, await work())
            except _core.Error as error:
                self._session.end(stream, *error.args)
            except MemoryError:
                self._session.end(
                    stream, Code.UNAVAILABLE, "the server has no memory for this call"
                )

        task = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _with_own_age(options: KeepaliveOptions) -> KeepaliveOptions:
    """Within a tenth of the flag's, so that clients who came together do not leave together."""
    age_ms = round(options.max_age_ms * random.uniform(0.9, 1.1))
    return dataclasses.replace(options, max_age_ms=age_ms) if age_ms else options


class _HostedCall:
    task: asyncio.Task[None]

    def __init__(
        self,
        session: _core.GrpcSession,
        stream: int,
        seldon_model: str,
        regions: _core.SharedRegions | None,
    ) -> None:
        self.regions = regions
        self.seldon_model = seldon_model
        self._session = session
        self._stream = stream
        self.messages: asyncio.Queue[bytes | None] = asyncio.Queue()

    async def read(self) -> bytes | None:
        self._session.read(self._stream)
        # Even if the message is there already: a client with many must not keep the loop to itself.
        await asyncio.sleep(0)
        return await self.messages.get()

    async def write(self, message: bytes) -> None:
        self._session.write(self._stream, message)
