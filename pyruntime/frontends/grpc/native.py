"""The default gRPC transport: connects a socket of the event loop to a C++ HTTP/2 session.

It also inflates and deflates the session's messages, the large ones on another thread.
"""

from __future__ import annotations

import asyncio
import dataclasses
import random
import threading
import zlib
from functools import partial

from pyruntime import _core
from pyruntime._core import MAX_GRPC_MESSAGE_BYTES, Code, Error
from pyruntime.common import bulk
from pyruntime.common.compression import (
    CODINGS,
    MAX_DEFLATED_ON_LOOP,
    MAX_INFLATED_ON_LOOP,
)
from pyruntime.frontends.grpc.methods import Methods
from pyruntime.frontends.grpc.transport import GrpcTransport
from pyruntime.frontends.listener import Connection, Listener
from pyruntime.options.fields import KeepaliveOptions, Options

_Bytes = bytes | memoryview

# By --grpc-infer-response-compression-level.
_COMPRESSION_LEVELS = {"low": 1, "medium": 6, "high": 9}

# A message counts as waiting only once it is inflated, so only one at a time may grow past this.
_MAX_INFLATED_TOGETHER = 64 << 20
_inflating_more = threading.Lock()


class GrpcConnection(GrpcTransport, Connection, asyncio.BufferedProtocol):
    """Python runs once for each read and each write here, however many requests they hold."""

    _session: _core.GrpcSession
    _shared_buffer: memoryview

    def __init__(self, methods: Methods, options: Options, listener: Listener) -> None:
        Connection.__init__(self, listener)
        GrpcTransport.__init__(self, methods)
        self._keepalive = _with_jitter(options.grpc_keepalive)
        self._compression_level = _COMPRESSION_LEVELS.get(options.grpc_compression_level, 0)
        self._is_in_large_frame = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.regions = self.regions_of_client(self._methods.regions)
        compresses = self._compression_level != 0
        is_encrypted = self._listener.port.tls is not None
        self._session = _core.GrpcSession(
            self._methods.engine, self, compresses, is_encrypted, self._keepalive
        )
        self._shared_buffer = self._session.read_buffer()
        self._methods.engine.run_pass()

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
            self.count_bulk(nbytes)

    def resume_bulk(self) -> None:
        super().resume_bulk()
        if self._session.awaits_bulk_turn():
            # After the next poll, or a long reply would keep the connection from being read.
            asyncio.get_running_loop().call_soon(self._session.resume_bulk)

    def pause_writing(self) -> None:
        self._session.pause_writing()

    def resume_writing(self) -> None:
        self._session.resume_writing()

    def inflate(self, stream: int, encoding: str, message: _Bytes) -> None:
        work = partial(inflate, message, encoding)
        self._start(stream, work, self._session.on_inflated)

    def deflate(self, stream: int, encoding: str, pieces: list[_Bytes]) -> None:
        work = partial(deflate, pieces, encoding, self._compression_level)
        self._start(stream, work, self._session.on_deflated)


def _with_jitter(options: KeepaliveOptions) -> KeepaliveOptions:
    """Varies the maximum age by a tenth, so that clients do not all reconnect at once."""
    age_ms = round(options.max_age_ms * random.uniform(0.9, 1.1))
    return dataclasses.replace(options, max_age_ms=age_ms) if age_ms else options


async def inflate(message: _Bytes, encoding: str, limit: int = MAX_GRPC_MESSAGE_BYTES) -> bytes:
    """Raises Error, as soon as the result passes `limit` if it does."""
    result = None
    if len(message) <= MAX_INFLATED_ON_LOOP:
        result = _inflate(message, encoding, min(limit, MAX_INFLATED_ON_LOOP))
    if result is None:
        result = await bulk.run(_inflate_large, message, encoding, limit)
    if result is None:
        raise Error(Code.INVALID_ARGUMENT, f"the message inflates past the limit of {limit} bytes")
    return result


async def deflate(pieces: list[_Bytes], encoding: str, level: int) -> bytes:
    if sum(map(len, pieces)) <= MAX_DEFLATED_ON_LOOP:
        return _deflate(pieces, encoding, level)
    return await bulk.run(_deflate, pieces, encoding, level)


def _deflate(pieces: list[_Bytes], encoding: str, level: int) -> bytes:
    packer = zlib.compressobj(level, wbits=CODINGS[encoding.encode()])
    return b"".join([*map(packer.compress, pieces), packer.flush()])


def _inflate_large(message: _Bytes, encoding: str, limit: int) -> bytes | None:
    result = _inflate(message, encoding, min(limit, _MAX_INFLATED_TOGETHER))
    if result is not None or limit <= _MAX_INFLATED_TOGETHER:
        return result
    if not _inflating_more.acquire(blocking=False):
        problem = f"another message of over {_MAX_INFLATED_TOGETHER} bytes is being inflated"
        raise Error(Code.UNAVAILABLE, f"the server is overloaded: {problem}; try again later")
    try:
        return _inflate(message, encoding, limit)
    finally:
        _inflating_more.release()


def _inflate(message: _Bytes, encoding: str, limit: int) -> bytes | None:
    unpacker = zlib.decompressobj(CODINGS[encoding.encode()])
    try:
        result = unpacker.decompress(message, limit + 1)
    except zlib.error as error:
        raise _refusal(encoding, str(error)) from error
    if len(result) > limit:
        return None
    if not unpacker.eof:
        raise _refusal(encoding, "it is cut short")
    if unpacker.unused_data:
        raise _refusal(encoding, f"{len(unpacker.unused_data)} bytes follow its end")
    return result


def _refusal(encoding: str, problem: str) -> Error:
    return Error(Code.INVALID_ARGUMENT, f"the message is not valid {encoding}: {problem}")
