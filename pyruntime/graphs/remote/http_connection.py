"""One HTTP/1.1 connection to a remote service, which carries one call at a time."""

from __future__ import annotations

import asyncio
import select
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import httptools

from pyruntime.graphs.remote.address import MAX_REPLY_BYTES

_MAX_HEAD_BYTES = 1 << 20
_MAX_JOINED_BYTES = 64 << 10  # a larger body is written after its head, rather than copied to it


@dataclass(slots=True)
class HttpReply:
    status: int
    body: bytes
    headers: dict[bytes, bytes]  # names are in lower case


class BadReplyError(OSError):
    pass


class HttpConnection(asyncio.Protocol):
    """The `on_` methods are httptools' callbacks."""

    _transport: asyncio.Transport

    def __init__(self, on_lost: Callable[[HttpConnection], None]) -> None:
        self.is_reusable = False
        self._on_lost = on_lost
        self._is_lost = False
        self._parser = httptools.HttpResponseParser(self)
        self._reply: asyncio.Future[HttpReply] | None = None
        self._has_begun = False
        self._status = 0  # until the head has ended
        self._headers: dict[bytes, bytes] = {}
        self._pieces: list[bytes] = []
        self._body_bytes = 0
        self._other_bytes = 0  # since the last piece of the body

    def is_idle(self) -> bool:
        """Whether the service has neither closed nor written, which the loop may not know yet."""
        if self._is_lost or self._transport.is_closing():
            return False
        events = select.poll()
        events.register(self._transport.get_extra_info("socket").fileno(), select.POLLIN)
        return not events.poll(0)

    def send(self, head: bytes, body: bytes) -> asyncio.Future[HttpReply]:
        """The future fails with OSError."""
        reply = self._reply = asyncio.get_running_loop().create_future()
        self.is_reusable = self._has_begun = False
        self._body_bytes = self._other_bytes = 0
        if self._is_lost or self._transport.is_closing():
            self._fail(OSError("the connection was closed"))
        elif len(body) <= _MAX_JOINED_BYTES:
            self._transport.write(head + body)
        else:
            self._transport.writelines((head, body))
        return reply

    def close(self) -> None:
        self.is_reusable = False
        if not self._is_lost:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        self.is_reusable = False
        if not self._has_begun:
            self._fail(OSError("the connection was closed before a reply"))
        elif self._status and exc is None and not self._is_framed():
            self._finish()
        else:
            self._fail(BadReplyError("the connection was closed in the middle of the reply"))
        self._pieces = []
        del self._parser  # it refers back to us
        self._on_lost(self)

    def data_received(self, data: bytes) -> None:
        if self._reply is None:  # such as the 408 that some servers send before they close
            self.close()
            return
        self._has_begun = True
        self._other_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(BadReplyError(f"the reply is not valid HTTP/1.1: {error}"))
        if self._other_bytes > _MAX_HEAD_BYTES:
            self._fail(BadReplyError(f"the reply's headers are over {_MAX_HEAD_BYTES} bytes"))

    def on_message_begin(self) -> None:
        if self._reply is None:
            self.close()  # nobody asked for this one

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.rstrip()

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()
        # The parser has checked the digits, and `int` refuses thousands of zeros.
        self._check_size(int(self._headers.get(b"content-length", b"").lstrip(b"0") or 0))

    def on_body(self, piece: bytes) -> None:
        self._other_bytes = 0
        self._body_bytes += len(piece)
        self._pieces.append(piece)
        self._check_size(self._body_bytes)

    def on_message_complete(self) -> None:
        if self._status < 200:  # the real reply follows
            self._status, self._headers = 0, {}
        elif self._reply is not None:
            # A service may answer before it has read the whole request.
            is_sent = self._transport.get_write_buffer_size() == 0
            self.is_reusable = is_sent and self._parser.should_keep_alive()
            self._finish()

    def _is_framed(self) -> bool:
        return b"content-length" in self._headers or b"transfer-encoding" in self._headers

    def _check_size(self, size: int) -> None:
        if size > MAX_REPLY_BYTES:
            self._fail(too_large())

    def _finish(self) -> None:
        reply, self._reply = self._reply, None
        if reply is not None and not reply.done():
            reply.set_result(HttpReply(self._status, b"".join(self._pieces), self._headers))
        self._status, self._headers, self._pieces = 0, {}, []

    def _fail(self, error: OSError) -> None:
        reply, self._reply = self._reply, None
        if reply is not None and not reply.done():
            reply.set_exception(error)
        self.close()


def too_large() -> BadReplyError:
    return BadReplyError(f"the reply is longer than the limit of {MAX_REPLY_BYTES} bytes")
