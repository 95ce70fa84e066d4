"""The default gRPC transport: the event loop's sockets around the core's HTTP/2 session."""

from __future__ import annotations

import asyncio

from pyruntime import _core
from pyruntime.frontends.grpc.methods import Methods
from pyruntime.frontends.listener import Connection, Listener


class GrpcConnection(Connection, asyncio.BufferedProtocol):
    """Python runs once for each read and each write here, however many requests they hold."""

    _session: _core.GrpcSession

    def __init__(self, engine: _core.Engine, methods: Methods, listener: Listener) -> None:
        super().__init__(listener)
        self._engine = engine
        self._methods = methods
        self._calls: set[asyncio.Task[None]] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._session = _core.GrpcSession(self._engine, self)
        self._engine.turn()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._session.close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._session.read_buffer()

    def buffer_updated(self, nbytes: int) -> None:
        if self.is_finished:
            self.discard_input()
        else:
            self._session.receive(nbytes)

    def pause_writing(self) -> None:
        self._session.pause_writing()

    def resume_writing(self) -> None:
        self._session.resume_writing()

    def drain(self) -> None:
        self._session.drain()

    def serves(self, path: bytes) -> bool:
        return self._methods.serves(path.decode("latin-1"))

    def on_call(self, stream: int, path: bytes, message: bytes) -> None:
        call = asyncio.create_task(self._answer(stream, path.decode("latin-1"), message))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    async def _answer(self, stream: int, path: str, message: bytes) -> None:
        try:
            self._session.answer(stream, await self._methods.call(path, message))
        except _core.Error as error:
            self._session.fail(stream, *error.args)
