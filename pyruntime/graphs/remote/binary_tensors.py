"""Posts tensors to a V2 service over HTTP: as binary data if it takes that, and else as JSON.

A service that takes them lists `binary_tensor_data` among the extensions in its server metadata.
That is asked for separately, so no inference request is ever spent on finding out.
"""

from __future__ import annotations

import asyncio
import time

import msgspec

from pyruntime._core import Code, Encoding, Error, Packet
from pyruntime.graphs import codecs
from pyruntime.graphs.remote.address import Headers
from pyruntime.graphs.remote.http_service import HttpReply, HttpService

REFRESH_S = 30.0  # an older answer is still used while the service is asked again
MAX_WAIT_S = 0.25  # for the first answer, after which calls go as JSON until it comes

_METADATA_TIMEOUT_S = 5.0
_JSON_SIZE = b"inference-header-content-length"
_UNREADABLE = (400, 415, 422)  # how a service refuses a body that it cannot parse
_NO_SUCH_ROUTE = (404, 405, 501)


class _Metadata(msgspec.Struct):
    extensions: list[object] | None = None


class TensorPoster:
    def __init__(self, service: HttpService) -> None:
        """The service's path must contain `/v2/`."""
        self._service = service
        path, mark, query = service.address.target.partition("?")
        root = path.rpartition("/v2/models/")[0] if "/v2/models/" in path else path.split("/v2/")[0]
        self._metadata_target = f"{root}/v2{mark}{query}"
        self._takes_binary = False
        self._asking: asyncio.Task[bool | None] | None = None
        self._ask_again_at = 0.0
        self._wait_until = 0.0  # for the first answer

    async def post(self, packet: Packet, headers: Headers, timeout_s: float | None) -> HttpReply:
        began = time.monotonic()

        def left_s() -> float | None:
            return None if timeout_s is None else timeout_s - (time.monotonic() - began)

        if self._asking is None:
            self._wait_until = began + MAX_WAIT_S
        if began >= self._ask_again_at:
            self._ask(headers)
        if began < self._wait_until:
            await self._answer(self._wait_until - began, timeout_s)
        if self._takes_binary:
            body, json_size = await codecs.encode_binary_request(packet)
            framing = (
                (b"content-type", b"application/octet-stream"),
                (_JSON_SIZE, b"%d" % json_size),
            )
            reply = await self._service.post(body, [*headers, *framing], left_s())
            if reply.status not in _UNREADABLE:
                return reply
            # If the service has been replaced by one that reads only JSON, it has run nothing.
            self._ask(headers)
            if await self._answer(_METADATA_TIMEOUT_S, left_s()) is not False:
                return reply
        body = await codecs.encode_request(packet, Encoding.JSON)
        return await self._service.post(body, headers, left_s())

    def _ask(self, headers: Headers) -> None:
        if self._asking is None or self._asking.done():
            self._ask_again_at = time.monotonic() + REFRESH_S
            self._asking = asyncio.create_task(self._read_metadata(headers))

    async def _answer(self, wait_s: float, timeout_s: float | None) -> bool | None:
        """Leaves most of a call's `timeout_s` for the call itself."""
        asking = self._asking
        assert asking is not None
        if not asking.done():
            wait_s = wait_s if timeout_s is None else min(wait_s, timeout_s / 10)
            await asyncio.wait([asking], timeout=wait_s)
        return asking.result() if asking.done() else None

    async def _read_metadata(self, headers: Headers) -> bool | None:
        """Whether it takes binary tensors, or None if it did not say."""
        try:
            reply = await self._service.get(self._metadata_target, headers, _METADATA_TIMEOUT_S)
        except Error:
            reply = None
        if reply is None or (reply.status >= 500 and reply.status not in _NO_SUCH_ROUTE):
            self._ask_again_at = time.monotonic() + 1  # it may be starting
            return None
        if reply.status != 200 and reply.status not in _NO_SUCH_ROUTE:
            return None
        try:
            extensions = msgspec.json.decode(reply.body, type=_Metadata).extensions or []
        except (ValueError, RecursionError, msgspec.DecodeError):
            extensions = []
        self._takes_binary = "binary_tensor_data" in extensions
        return self._takes_binary


def json_size_of(reply: HttpReply) -> int | None:
    """None unless binary tensors follow the reply's JSON. Raises Error."""
    if (text := reply.headers.get(_JSON_SIZE)) is None:
        return None
    if not (text.isdigit() and len(text) < 20 and 0 < int(text) <= len(reply.body)):
        raise Error(
            Code.UNAVAILABLE,
            f"the reply's Inference-Header-Content-Length is {text[:40]!r}; "
            f"expected the size of the JSON that starts its {len(reply.body)} bytes",
        )
    return int(text)
