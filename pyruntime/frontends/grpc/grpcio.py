"""The fallback gRPC transport, for builds without libnghttp2, and --grpc-transport=grpcio.

It only relays messages between grpcio and a `GrpcioSession`, in which the same C++ code as on the
native transport checks keys, admits requests, orders responses and drops stalled readers.
"""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import weakref
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc

from pyruntime import _core
from pyruntime.frontends.grpc.methods import INFER_PATH, Methods
from pyruntime.frontends.grpc.transport import GrpcTransport
from pyruntime.frontends.port import Port, PortError
from pyruntime.options.access import Tls
from pyruntime.options.fields import KeepaliveOptions, Options

_COMPRESSION_LEVELS = ("none", "low", "medium", "high")  # in grpcio's order
_STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}
_MAX_CALLS = 1024  # at once on a connection, as on the native transport
_MAX_TIMEOUT_MS = 10**8  # grpc-timeout has eight digits
_UNTIL_CLOSED_S = 2**31  # the server bounds the wait, with `close`
_GOODBYE_S = 2  # after the last call; grpcio would wait far longer for a client that is gone


class GrpcioEndpoint:
    def __init__(self, port: Port, methods: Methods, options: Options) -> None:
        self.port = port
        self._methods = methods
        self._options = options
        self._credentials = _credentials(port.address.tls) if port.address.tls else None
        self._server: Any = None
        self._open_calls: set[_GrpcioCall] = set()
        self._quotas = weakref.WeakValueDictionary[str, _core.ConnectionQuota]()  # by peer

    async def start(self) -> None:
        options = {
            "grpc.so_reuseport": int(self.port.address.is_shared),
            "grpc.max_receive_message_length": _core.MAX_GRPC_MESSAGE_BYTES,
            "grpc.max_concurrent_streams": _MAX_CALLS,
            "grpc.max_send_message_length": _core.MAX_GRPC_MESSAGE_BYTES,
            **_keepalive_arguments(self._options.grpc_keepalive),
        }
        if level := _COMPRESSION_LEVELS.index(self._options.grpc_compression_level):
            options["grpc.default_compression_level"] = level
        server = grpc.aio.server(options=list(options.items()))
        server.add_generic_rpc_handlers([self])
        self.port.release()  # grpcio cannot take a socket over
        try:
            if self._credentials is None:
                server.add_insecure_port(self.port.location)
            else:
                server.add_secure_port(self.port.location, self._credentials)
        except RuntimeError as error:
            raise PortError(self.port.address, error) from error
        await server.start()
        self._server = server

    async def drain(self) -> None:
        self._methods.draining.set()
        for call in self._open_calls:
            call.drain()
        if self._server is None:
            return
        stopping = asyncio.create_task(self._server.stop(_UNTIL_CLOSED_S))
        while not stopping.done():
            had_calls = bool(self._open_calls)
            await asyncio.wait([stopping], timeout=_GOODBYE_S)
            if not (had_calls or self._open_calls):
                await self._server.stop(None)

    async def close(self) -> None:
        self.port.release()
        if self._server is not None:
            await self._server.stop(None)

    def service(self, details: Any) -> Any:
        """grpcio asks this for the handler of each call."""
        # With a unary request, it would never hear of a call that ends with no message.
        if details.method == INFER_PATH:
            return grpc.stream_unary_rpc_method_handler(self._serve_infer)
        return grpc.stream_stream_rpc_method_handler(partial(self._serve, details.method))

    async def _serve_infer(self, _: object, context: Any) -> bytes | None:
        quota = self._quotas.setdefault(context.peer(), _core.ConnectionQuota(self._methods.engine))
        headers = [(":path", INFER_PATH)]
        if (left_s := context.time_remaining()) is not None and left_s * 1000 < _MAX_TIMEOUT_MS:
            headers.append(("grpc-timeout", f"{int(left_s * 1000)}m"))
        return await self._open(context, headers, quota).relay_unary()

    async def _serve(self, path: str, _: object, context: Any) -> None:
        quota = _core.ConnectionQuota(self._methods.engine)  # each stream counts as a connection
        await self._open(context, [(":path", path)], quota).relay_stream()

    def _open(
        self, context: Any, headers: list[tuple[str, str]], quota: _core.ConnectionQuota
    ) -> _GrpcioCall:
        call = _GrpcioCall(self._methods, self._regions(context), quota, context)

        def on_done(_: object) -> None:
            self._open_calls.discard(call)
            call.close_session()

        self._open_calls.add(call)
        context.add_done_callback(on_done)
        call.start(headers)
        return call

    def _regions(self, context: Any) -> _core.SharedRegions | None:
        if self._methods.regions is None:
            return None
        # Such as ipv4:127.0.0.1:5000, or ipv6:%5B::1%5D:5000.
        host, _, number = unquote(context.peer()).partition(":")[2].rpartition(":")
        client = host.strip("[]"), int(number or 0)
        # grpcio does not say which address was called. A client on this host sends from that one.
        server = client[0] if self.port.host in ("0.0.0.0", "::") else self.port.host
        is_public = not self.port.is_loopback
        return self._methods.regions.for_client(client, (server, self.port.number), is_public)


class _GrpcioCall(GrpcTransport):
    _session: _core.GrpcioSession

    def __init__(
        self,
        methods: Methods,
        regions: _core.SharedRegions | None,
        quota: _core.ConnectionQuota,
        context: Any,
    ) -> None:
        super().__init__(methods)
        self.regions = regions
        self._quota = quota  # the endpoint refers to it only weakly
        self._context = context
        self._may_read, self._may_write = asyncio.Event(), asyncio.Event()
        self._streaming: asyncio.Task[None] | None = None
        self._session = _core.GrpcioSession(methods.engine, self, quota)

    def start(self, headers: list[tuple[str, str]]) -> None:
        metadata = self._context.invocation_metadata()
        self._session.start(headers + [(k, v) for k, v in metadata if isinstance(v, str)])
        if self._methods.draining.is_set():
            self.drain()

    def on_change(self) -> None:
        self._may_read.set()
        self._may_write.set()

    def abort(self) -> None:
        if self._streaming is not None:
            self._streaming.cancel()

    async def relay_unary(self) -> bytes | None:
        session = self._session
        if session.status() is None:
            session.receive(await self._read(), True)
        while (status := session.status()) is None:
            await _next_change(self._may_write)
        headers = _sendable(session.reply_headers())
        if (reply := session.next_message()) is None:
            self._context.set_trailing_metadata(headers)  # a failed call sends nothing else
            await self._end(*status)
        elif headers:
            await self._context.send_initial_metadata(headers)
        return reply

    async def relay_stream(self) -> None:
        session = self._session
        self._streaming = asyncio.current_task()
        reading = asyncio.create_task(self._read_stream())
        try:
            while True:
                if (message := session.next_message()) is not None:
                    await self._context.write(message)
                    session.on_written()
                elif (status := session.status()) is not None:
                    break
                else:
                    await _next_change(self._may_write)
        except grpc.aio.BaseError as error:
            raise asyncio.CancelledError from error  # the client has left
        finally:
            reading.cancel()
        await self._end(*status)

    async def _read_stream(self) -> None:
        is_last = False
        with contextlib.suppress(grpc.aio.BaseError):  # grpcio is ending the call
            while not is_last:
                while not self._session.wants_message():
                    await _next_change(self._may_read)
                message = await self._read()
                is_last = message is None
                self._session.receive(message, is_last)

    async def _read(self) -> bytes | None:
        message = await self._context.read()
        return None if message is grpc.aio.EOF else bytes(message)

    async def _end(self, code: int, message: str) -> None:
        if code != 0:
            await self._context.abort(_STATUS_CODES[code], message)


async def _next_change(event: asyncio.Event) -> None:
    event.clear()
    await event.wait()


def _keepalive_arguments(options: KeepaliveOptions) -> dict[str, int]:
    ages = {
        "grpc.max_connection_age_ms": options.max_age_ms,
        "grpc.max_connection_age_grace_ms": options.max_age_grace_ms,
    }
    return {name: ms for name, ms in ages.items() if ms} | {
        "grpc.keepalive_time_ms": options.time_ms,
        "grpc.keepalive_timeout_ms": options.timeout_ms,
        "grpc.http2.ping_timeout_ms": options.timeout_ms,
        "grpc.keepalive_permit_without_calls": int(options.permits_without_calls),
        "grpc.http2.max_pings_without_data": options.max_pings_without_data,
        "grpc.http2.min_ping_interval_without_data_ms": options.min_ping_interval_ms,
        "grpc.http2.max_ping_strikes": options.max_ping_strikes,
    }


def _credentials(tls: Tls) -> Any:
    pair = _read_pem(tls.key), _read_pem(tls.certificate)
    roots = _read_pem(tls.client_authorities) if tls.client_authorities else None
    return grpc.ssl_server_credentials([pair], roots, require_client_auth=roots is not None)


def _read_pem(path: str) -> bytes:
    return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)


def _sendable(headers: list[tuple[bytes, bytes]]) -> tuple[tuple[str, str], ...]:
    """grpcio receives values that it refuses to send."""
    pairs = ((name.decode(), value.decode()) for name, value in headers)
    return tuple(pair for pair in pairs if pair[1].isascii() and pair[1].isprintable())
