"""The second gRPC transport, on grpcio, for builds without libnghttp2."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

import grpc

from pyruntime import _core
from pyruntime.frontends.grpc.methods import INFER_PATH, Methods
from pyruntime.frontends.port import Port, PortError

_STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}
_UNTIL_CLOSED_S = 2**31  # the server bounds the wait, with `close`


class AioEndpoint:
    def __init__(self, port: Port, engine: _core.Engine, methods: Methods) -> None:
        self.port = port
        self._engine = engine
        self._methods = methods
        self._server: Any = None

    async def start(self) -> None:
        options = {
            "grpc.so_reuseport": int(self.port.address.is_shared),
            "grpc.max_receive_message_length": _core.MAX_GRPC_MESSAGE_BYTES,
            "grpc.max_send_message_length": _core.MAX_GRPC_MESSAGE_BYTES,
        }
        server = grpc.aio.server(options=list(options.items()))
        server.add_generic_rpc_handlers([self])
        self.port.release()  # grpcio cannot take a socket over
        try:
            server.add_insecure_port(self.port.location)
        except RuntimeError as error:
            raise PortError(self.port.address, error) from error
        await server.start()
        self._server = server

    async def drain(self) -> None:
        if self._server is not None:
            await asyncio.shield(self._server.stop(_UNTIL_CLOSED_S))

    async def close(self) -> None:
        self.port.release()
        if self._server is not None:
            await self._server.stop(None)

    def service(self, call: Any) -> Any:
        """grpcio asks this for the handler of each call."""
        if call.method == INFER_PATH or self._methods.serves(call.method):
            # As a unary handler, it would never hear of a call that ends with no message.
            return grpc.stream_unary_rpc_method_handler(partial(self._answer, call.method))
        return grpc.stream_stream_rpc_method_handler(partial(_refuse, call.method))

    async def _answer(self, path: str, _: object, context: Any) -> bytes | None:
        try:
            if (message := await context.read()) is grpc.aio.EOF:
                problem = "the request ended before its message was whole"
                raise _core.Error(_core.Code.INVALID_ARGUMENT, problem)
            if path == INFER_PATH:
                return await self._infer(message, context.time_remaining())
            return await self._methods.call(path, message)
        except _core.Error as error:
            await _abort(context, *error.args)
            return None

    async def _infer(self, message: bytes, timeout_s: float | None) -> bytes:
        inference = _core.Inference.from_proto(self._engine, message)
        try:
            done = asyncio.Event()
            inference.start(done.set, None if timeout_s is None else int(timeout_s * 1e6))
            await done.wait()
            return inference.proto_reply()
        finally:
            inference.close()


async def _refuse(path: str, _: object, context: Any) -> None:
    await _abort(context, _core.Code.UNSUPPORTED, f"method {path} is not supported")


async def _abort(context: Any, code: _core.Code, message: str) -> None:
    number, details = _core.grpc_status(code, message)
    await context.abort(_STATUS_CODES[number], details)
