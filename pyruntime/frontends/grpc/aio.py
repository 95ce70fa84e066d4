"""The second gRPC transport, on grpcio, for builds without libnghttp2."""

from __future__ import annotations

import asyncio
import codecs
import weakref
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import grpc

from pyruntime import _core
from pyruntime.frontends.grpc.aio_stalls import WriteWatch
from pyruntime.frontends.grpc.aio_stream import StreamInfer
from pyruntime.frontends.grpc.metadata import is_forwarded
from pyruntime.frontends.grpc.methods import INFER_PATH, STREAM_INFER_PATH, Methods, only_message
from pyruntime.frontends.port import Port, PortError
from pyruntime.options import KeepaliveOptions, Options, Tls

_COMPRESSION_LEVELS = ("none", "low", "medium", "high")  # in grpcio's order
_STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}
_MAX_CALLS = 1024  # at once on a connection, as on the native transport
_MAX_UNCOUNTED_BYTES = 16 << 10  # of an answer that grpcio has still to send
_UNTIL_CLOSED_S = 2**31  # the server bounds the wait, with `close`
_GOODBYE_S = 2  # after the last call; grpcio would wait far longer for a client that is gone


class AioEndpoint:
    def __init__(
        self, port: Port, engine: _core.Engine, methods: Methods, options: Options
    ) -> None:
        self.port = port
        self._engine = engine
        self._methods = methods
        self._forward_pattern = options.grpc_forward_pattern
        self._compression_level = _COMPRESSION_LEVELS.index(options.grpc_compression_level)
        self._credentials = _credentials(port.address.tls) if port.address.tls else None
        self._keepalive = options.grpc_keepalive
        self._server: Any = None
        self._open_calls = 0
        self._quotas = weakref.WeakValueDictionary[str, _core.ConnectionQuota]()  # by peer

    async def start(self) -> None:
        options = {
            "grpc.so_reuseport": int(self.port.address.is_shared),
            "grpc.max_receive_message_length": _core.MAX_GRPC_MESSAGE_BYTES,
            "grpc.max_concurrent_streams": _MAX_CALLS,
            "grpc.max_send_message_length": _core.MAX_GRPC_MESSAGE_BYTES,
            **_keepalive_arguments(self._keepalive),
        }
        if self._compression_level:
            options["grpc.default_compression_level"] = self._compression_level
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
        if self._server is None:
            return
        stopping = asyncio.create_task(self._server.stop(_UNTIL_CLOSED_S))
        while not stopping.done():
            had_calls = self._open_calls
            await asyncio.wait([stopping], timeout=_GOODBYE_S)
            if not (had_calls or self._open_calls):
                await self._server.stop(None)

    async def close(self) -> None:
        self.port.release()
        if self._server is not None:
            await self._server.stop(None)

    def service(self, call: Any) -> Any:
        """grpcio asks this for the handler of each call."""
        if (guard := self._methods.guard) is not None:
            entries = call.invocation_metadata
            shown = {k.encode(): v.encode() for k, v in entries if k in guard.secret_names}
            if refusal := guard.refusal(call.method, shown):
                return grpc.stream_stream_rpc_method_handler(partial(_refuse, refusal))
        # As a unary handler, it would never hear of a call that ends with no message.
        if call.method == INFER_PATH:
            return grpc.stream_unary_rpc_method_handler(self._answer_infer)
        return grpc.stream_stream_rpc_method_handler(partial(self._answer, call.method))

    def _count(self, context: Any) -> None:
        self._open_calls += 1
        context.add_done_callback(self._on_call_done)

    def _on_call_done(self, _: object) -> None:
        self._open_calls -= 1

    async def _answer(self, path: str, _: object, context: Any) -> None:
        self._count(context)
        call = _Call(context, self._regions(context))
        try:
            if path == STREAM_INFER_PATH:
                stream = StreamInfer(self._engine, call, self._metadata(context), call.regions)
                await stream.serve(self._methods.draining)
            elif self._methods.serves(path):
                await self._methods.serve(path, call)
            else:
                raise _core.Error(_core.Code.UNSUPPORTED, f"method {path} is not supported")
        except _core.Error as error:
            await _abort(context, *error.args)

    async def _answer_infer(self, _: object, context: Any) -> bytes | None:
        self._count(context)
        call = _Call(context, self._regions(context))
        try:
            return await self._infer(await only_message(call), call.regions, context)
        except _core.Error as error:
            await _abort(context, *error.args)
            return None

    async def _infer(
        self, message: bytes, regions: _core.SharedRegions | None, context: Any
    ) -> bytes:
        inference = _core.Inference.from_proto(
            self._engine, message, self._metadata(context), regions
        )
        quota = self._quotas.setdefault(context.peer(), _core.ConnectionQuota(self._engine))
        inference.count_against(quota)
        reply = b""
        try:
            done = asyncio.Event()
            timeout_s = context.time_remaining()
            inference.start(done.set, None if timeout_s is None else int(timeout_s * 1e6), None)
            await done.wait()
            reply = inference.proto_reply()
        except _core.Error:
            context.set_trailing_metadata(_echoed(inference))  # a failed call sends nothing else
            raise
        finally:
            if len(reply) <= _MAX_UNCOUNTED_BYTES:
                inference.close()
            else:
                _count_until_sent(inference, context)
        if echoed := _echoed(inference):
            await context.send_initial_metadata(echoed)
        return reply

    def _regions(self, context: Any) -> _core.SharedRegions | None:
        if self._methods.regions is None:
            return None
        # Such as ipv4:127.0.0.1:5000, or ipv6:%5B::1%5D:5000.
        host, _, number = unquote(context.peer()).partition(":")[2].rpartition(":")
        client = host.strip("[]"), int(number or 0)
        # grpcio does not say which address was called. A client on this host sends from that one.
        server = client[0] if self.port.host in ("0.0.0.0", "::") else self.port.host
        is_opened = not self.port.is_loopback
        return self._methods.regions.for_client(client, (server, self.port.number), is_opened)

    def _metadata(self, context: Any) -> _core.CallMetadata:
        entries = _text_metadata(context)
        if (guard := self._methods.guard) is not None:
            entries = [entry for entry in entries if entry[0] not in guard.secret_names]
        forwarded = [entry for entry in entries if is_forwarded(self._forward_pattern, entry[0])]
        return _core.CallMetadata(entries, forwarded)


class _Call:
    def __init__(self, context: Any, regions: _core.SharedRegions | None) -> None:
        self.regions = regions
        self._context = context

    @property
    def seldon_model(self) -> str:
        return dict(_text_metadata(self._context)).get("seldon-model", "")

    async def read(self) -> bytes | None:
        message = await self._context.read()
        return None if message is grpc.aio.EOF else bytes(message)

    async def write(self, message: bytes) -> None:
        try:
            await self._context.write(message)
        except grpc.aio.BaseError as error:
            raise asyncio.CancelledError from error  # the client has left


def _count_until_sent(inference: _core.Inference, context: Any) -> None:
    """grpcio cannot take an answer back, so one that stalls in others' way only stops counting."""
    watch = WriteWatch(inference.is_in_the_way, inference.close)

    def on_sent(_: object) -> None:
        watch.close()
        inference.close()

    context.add_done_callback(on_sent)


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


def _text_metadata(context: Any) -> list[tuple[str, str]]:
    entries = context.invocation_metadata()
    return [(name, value) for name, value in entries if isinstance(value, str)]


def _echoed(inference: _core.Inference) -> tuple[tuple[str, str], ...]:
    """grpcio receives values that it refuses to send."""
    pairs = ((name.decode(), value.decode()) for name, value in inference.reply_headers())
    return tuple(pair for pair in pairs if pair[1].isascii() and pair[1].isprintable())


async def _refuse(refusal: str, _: object, context: Any) -> None:
    await _abort(context, _core.Code.UNAVAILABLE, refusal)


async def _abort(context: Any, code: _core.Code, message: str) -> None:
    number, details = _core.grpc_status(code, message)
    await context.abort(_STATUS_CODES[number], details)
