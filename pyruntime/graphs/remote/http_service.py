"""An HTTP or HTTPS client for one remote service, with a pool of kept-alive connections.

It is written on httptools because aiohttp takes three times the CPU for each call.
"""

from __future__ import annotations

import asyncio
import re
from urllib.parse import urljoin

from pyruntime._core import Error
from pyruntime.common.compression import CODINGS, MAX_INFLATED_ON_LOOP, inflated
from pyruntime.graphs.remote.address import MAX_REPLY_BYTES, Headers, ServiceAddress, parse_url
from pyruntime.graphs.remote.connector import Connector
from pyruntime.graphs.remote.http_connection import (
    BadReplyError,
    HttpConnection,
    HttpReply,
    too_large,
)

MAX_CONNECTIONS = 256  # further calls wait for a connection
# An idle connection is closed after this. Many servers close theirs after 5 s, and a call that
# crosses such a close must fail, since nothing shows that it did not arrive.
IDLE_S = 4.0

_MAX_REDIRECTS = 5
_NAME = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-z]+")
_VALUE = re.compile(rb"[^\x00-\x08\x0a-\x1f\x7f]*")
_HEAD = b"POST %b HTTP/1.1\r\nhost: %b\r\ncontent-length: %d\r\n%b\r\n"


class HttpService:
    def __init__(self, address: ServiceAddress) -> None:
        self.address = address
        self._host = address.authority.encode()
        self._connector = Connector(address)
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self._idle: dict[HttpConnection, asyncio.TimerHandle] = {}  # the newest is last

    async def post(
        self, body: bytes, headers: Headers = (), timeout_s: float | None = None
    ) -> HttpReply:
        """Returns a reply of any status, decompressed. The content is JSON unless `headers` say."""
        work = self._post(body, _header_lines(self.address.forwarded_headers(headers)))
        if timeout_s is None:
            return await work
        try:
            return await asyncio.wait_for(work, timeout_s)
        except asyncio.TimeoutError:
            raise self.address.timed_out(timeout_s) from None

    async def _post(self, body: bytes, lines: bytes) -> HttpReply:
        target: str | None = self.address.target
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                assert target is not None
                head = _HEAD % (target.encode(), self._host, len(body), lines)
                async with self._slots:
                    reply = await self._send(head, body)
                if (target := self._redirected(target, reply)) is None:
                    return await _decompressed(reply)
        except OSError as error:
            raise self.address.unreachable(error) from error
        raise self.address.unreachable(f"it redirected more than {_MAX_REDIRECTS} times")

    async def _connection(self) -> HttpConnection:
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if connection.is_idle():
                return connection
            connection.close()
        return await self._connector.connect(lambda: HttpConnection(self._forget))

    async def _send(self, head: bytes, body: bytes) -> HttpReply:
        """Sends once. The service may have acted on a call that it did not answer."""
        connection = await self._connection()
        try:
            return await connection.send(head, body)
        finally:
            if connection.is_reusable:
                self._idle[connection] = asyncio.get_running_loop().call_later(
                    IDLE_S, connection.close
                )
            else:
                connection.close()  # which is how HTTP/1.1 cancels a call

    def _forget(self, connection: HttpConnection) -> None:
        if timer := self._idle.pop(connection, None):
            timer.cancel()

    def _redirected(self, target: str, reply: HttpReply) -> str | None:
        """Where to post again. A remote cannot send us to another scheme, host or port."""
        if reply.status not in (307, 308) or not (location := reply.headers.get(b"location")):
            return None
        here = self.address
        try:
            there = parse_url(
                urljoin(f"{here.scheme}://{here.authority}{target}", location.decode())
            )
        except ValueError:
            return None
        is_same = (there.scheme, there.authority) == (here.scheme, here.authority)
        return there.target if is_same else None


def _header_lines(headers: Headers) -> bytes:
    """A header that came by another protocol may be one that HTTP cannot carry, and is left out."""
    kept = [one for one in headers if _NAME.fullmatch(one[0]) and _VALUE.fullmatch(one[1])]
    if all(name != b"content-type" for name, _ in kept):
        kept.append((b"content-type", b"application/json"))
    return b"".join([b"%b: %b\r\n" % header for header in kept])


async def _decompressed(reply: HttpReply) -> HttpReply:
    coding = reply.headers.pop(b"content-encoding", b"").lower()
    if coding in (b"", b"identity"):
        return reply
    if coding not in CODINGS:
        raise BadReplyError(f"its Content-Encoding is {coding[:40]!r}; expected gzip or deflate")
    try:
        is_small = len(reply.body) <= MAX_INFLATED_ON_LOOP
        body = inflated(reply.body, MAX_INFLATED_ON_LOOP) if is_small else None
        if body is None:
            body = await asyncio.to_thread(inflated, reply.body, MAX_REPLY_BYTES)
    except Error as error:
        raise BadReplyError(error.args[1]) from error
    if body is None:
        raise too_large()
    return HttpReply(reply.status, bytes(body), reply.headers)
