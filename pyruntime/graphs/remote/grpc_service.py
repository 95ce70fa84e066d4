"""A gRPC client for one model on a remote server that speaks the V2 protocol."""

import asyncio
import importlib
import re
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from pyruntime._core import Code, Encoding, Error, Packet
from pyruntime.graphs import codecs
from pyruntime.graphs.remote.address import MAX_REPLY_BYTES, Headers, ServiceAddress

IDLE_S = 60.0  # an idle connection is closed after this

_METHOD = "/inference.GRPCInferenceService/ModelInfer"
_TARGET = re.compile(r"/([^/?]+)(?:/([^/?]+))?/?")
_NAME = re.compile(rb"(?!content-type$|user-agent$|.*-bin$)[-_.0-9a-z]+")
_VALUE = re.compile(rb"[ -~]*")
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    # Calls fail at once between two tries to connect, which by default grow two minutes apart.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
# By gRPC's name for each. Most have the same name here.
_CODES = {
    **Code.__members__,
    "RESOURCE_EXHAUSTED": Code.UNAVAILABLE,
    "FAILED_PRECONDITION": Code.INVALID_ARGUMENT,
    "OUT_OF_RANGE": Code.INVALID_ARGUMENT,
    "UNIMPLEMENTED": Code.UNSUPPORTED,
}


class GrpcService:
    def __init__(self, address: ServiceAddress) -> None:
        if not (match := _TARGET.fullmatch(address.target)):
            raise ValueError(
                f"'{address}' does not name one model; "
                f"expected {address.scheme}://HOST:PORT/MODEL[/VERSION]"
            )
        self.address = address
        self.model, self.version = map(unquote, match.groups(""))
        # Here, while the graph loads: not on the loop, and not for a graph that has only HTTP.
        self._grpc = importlib.import_module("grpc")
        self._credentials = None
        if address.is_secure:  # it trusts what HTTPS does, or with no such file, grpcio's own roots
            file = ssl.get_default_verify_paths().cafile
            roots = Path(file).read_bytes() if file else None
            self._credentials = self._grpc.ssl_channel_credentials(roots)
        self._channel: Any = None
        self._method: Any = None
        self._open_calls = 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._closing: asyncio.Task[None] | None = None

    async def infer(
        self, packet: Packet, headers: Headers = (), timeout_s: float | None = None
    ) -> Packet:
        """The model's response, or a failed packet that has the remote's own error."""
        message = await codecs.encode_request(packet, Encoding.PROTO, self.model, self.version)
        template = Packet(packet.engine, packet.context).replace(model=self.model)
        metadata = [
            (name.decode(), value.decode())
            for name, value in self.address.forwarded_headers(headers)
            if _NAME.fullmatch(name) and _VALUE.fullmatch(value)
        ]
        self._begin_call()
        try:
            reply = await self._method(message, timeout=timeout_s, metadata=metadata)
        except self._grpc.aio.AioRpcError as error:
            code, details = _CODES.get(error.code().name, Code.INTERNAL), error.details() or ""
            if code is Code.DEADLINE_EXCEEDED and timeout_s is not None:
                raise self.address.timed_out(timeout_s) from None
            if code is Code.UNAVAILABLE and self._channel.get_state().name != "READY":
                raise self.address.unreachable(details) from None
            return template.replace(code=code, message=details or error.code().name)
        finally:
            self._end_call()
        try:
            return await codecs.decode_response(template, reply, Encoding.PROTO)
        except Error as error:
            raise self.address.unreachable(f"its reply is not valid: {error.args[1]}") from error

    def _begin_call(self) -> None:
        if self._channel is None:
            target = f"dns:///{self.address.bracketed_host}:{self.address.port}"
            if self._credentials is None:
                self._channel = self._grpc.aio.insecure_channel(target, _OPTIONS)
            else:
                self._channel = self._grpc.aio.secure_channel(target, self._credentials, _OPTIONS)
            self._method = self._channel.unary_unary(_METHOD)
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        self._open_calls += 1

    def _end_call(self) -> None:
        self._open_calls -= 1
        if self._open_calls == 0:
            self._idle_timer = asyncio.get_running_loop().call_later(IDLE_S, self._close)

    def _close(self) -> None:
        self._closing = asyncio.create_task(self._channel.close())
        self._channel = self._method = self._idle_timer = None
