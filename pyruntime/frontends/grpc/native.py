"""The default gRPC transport: connects a socket of the event loop to a C++ HTTP/2 session."""

from __future__ import annotations

import asyncio
import dataclasses
import random
from functools import partial

from pyruntime import _core
from pyruntime.frontends.grpc import compression
from pyruntime.frontends.grpc.methods import Methods
from pyruntime.frontends.grpc.transport import GrpcTransport
from pyruntime.frontends.listener import Connection, Listener
from pyruntime.options.fields import KeepaliveOptions, Options


class GrpcConnection(Connection, GrpcTransport, asyncio.BufferedProtocol):
    """Python runs once for each read and each write here, however many requests they hold."""

    _session: _core.GrpcSession
    _shared_buffer: memoryview

    def __init__(
        self, engine: _core.Engine, methods: Methods, options: Options, listener: Listener
    ) -> None:
        Connection.__init__(self, listener)
        GrpcTransport.__init__(self, methods, options.grpc_forward_pattern)
        self._engine = engine
        self._keepalive = _with_jitter(options.grpc_keepalive)
        self._compression_level = compression.LEVELS.get(options.grpc_compression_level, 0)
        self._is_in_large_frame = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.regions = self.regions_of_client(self._methods.regions)
        compresses = self._compression_level != 0
        self._session = _core.GrpcSession(self._engine, self, compresses, self._keepalive)
        self._shared_buffer = self._session.read_buffer()
        self._engine.run_pass()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.close_session()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._session.read_buffer() if self._is_in_large_frame else self._shared_buffer

    def buffer_updated(self, nbytes: int) -> None:
        if self.is_finished:
            self.discard_input()
        else:
            self._is_in_large_frame = self._session.receive(nbytes)
        if nbytes > _core.BULK_READ_BYTES:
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

    def inflate(self, stream: int, encoding: str, message: bytes) -> None:
        work = partial(compression.inflate, message, encoding)
        self._start(stream, work, self._session.on_inflated)

    def deflate(self, stream: int, encoding: str, message: bytes) -> None:
        work = partial(compression.deflate, message, encoding, self._compression_level)
        self._start(stream, work, self._session.on_deflated)


def _with_jitter(options: KeepaliveOptions) -> KeepaliveOptions:
    """Varies the maximum age by a tenth, so that clients do not all reconnect at once."""
    age_ms = round(options.max_age_ms * random.uniform(0.9, 1.1))
    return dataclasses.replace(options, max_age_ms=age_ms) if age_ms else options
