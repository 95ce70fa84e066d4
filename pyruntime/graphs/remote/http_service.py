"""An HTTP or HTTPS client for one remote service, with a pool of kept-alive connections.

It is our own, on httptools, because it runs on the server's event loop, and aiohttp and the other
asyncio clients were measured to take much more CPU for each call.
"""

from __future__ import annotations

import asyncio
import functools
import re
import select
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast
from urllib.parse import urljoin

import httptools

from pyruntime._core import Error
from pyruntime.common import bulk
from pyruntime.common.compression import CODINGS, MAX_INFLATED_ON_LOOP, inflated
from pyruntime.common.tasks import off_loop
from pyruntime.graphs.remote.address import MAX_REPLY_BYTES, Headers, ServiceAddress, parse_url

MAX_CONNECTIONS = 256  # further calls wait for a connection
# An idle connection is closed after this. Many servers close theirs after 5 s, and a call that
# crosses such a close must fail, since nothing shows that it did not arrive.
IDLE_S = 4.0
CONNECT_S = 10.0  # for each of a host's addresses, with the TLS handshake

_MAX_REDIRECTS = 5
_NAME = re.compile(rb"[-!#$%&'*+.^_`|~0-9a-z]+")
_VALUE = re.compile(rb"[^\x00-\x08\x0a-\x1f\x7f]*")
_POST = b"POST %b HTTP/1.1\r\nhost: %b\r\ncontent-length: %d\r\n%b\r\n"
_GET = b"GET %b HTTP/1.1\r\nhost: %b\r\n%b\r\n"
_MAX_HEAD_BYTES = 1 << 20
_MAX_JOINED_BYTES = 64 << 10  # a larger body is written after its head, rather than copied to it

_Resolved = tuple[list[str], ssl.SSLContext | None]  # the host's IP addresses

_tls_context = functools.cache(ssl.create_default_context)  # it reads every trusted certificate


class HttpService:
    def __init__(self, address: ServiceAddress) -> None:
        self.address = address
        self._host = address.authority.encode()
        self._lookup: asyncio.Task[_Resolved | OSError] | None = None
        self._slots = asyncio.Semaphore(MAX_CONNECTIONS)
        self._idle: dict[_Connection, asyncio.TimerHandle] = {}  # the newest is last

    async def post(
        self, body: bytes, headers: Headers = (), timeout_s: float | None = None
    ) -> HttpReply:
        """Returns a reply of any status, decompressed. The content is JSON unless `headers` say."""
        return await self._call(self.address.target, body, headers, timeout_s)

    async def get(self, target: str, headers: Headers, timeout_s: float) -> HttpReply:
        """Likewise, from another path of the same host."""
        return await self._call(target, None, headers, timeout_s)

    async def _call(
        self, target: str, body: bytes | None, headers: Headers, timeout_s: float | None
    ) -> HttpReply:
        work = self._follow(target, body, _header_lines(self.address.forwarded_headers(headers)))
        if timeout_s is None:
            return await work
        try:
            return await asyncio.wait_for(work, timeout_s)
        except asyncio.TimeoutError:
            raise self.address.timed_out(timeout_s) from None

    async def _follow(self, target: str, body: bytes | None, lines: bytes) -> HttpReply:
        try:
            for _ in range(_MAX_REDIRECTS + 1):
                if body is None:
                    head = _GET % (target.encode(), self._host, lines)
                else:
                    head = _POST % (target.encode(), self._host, len(body), lines)
                async with self._slots:
                    reply = await self._send(head, body or b"")
                if not (target := self._redirected(target, reply)):
                    return await _decompressed(reply)
        except OSError as error:
            raise self.address.unreachable(error) from error
        raise self.address.unreachable(f"it redirected more than {_MAX_REDIRECTS} times")

    async def _connection(self) -> _Connection:
        while self._idle:
            connection, timer = self._idle.popitem()
            timer.cancel()
            if connection.is_idle():
                return connection
            connection.close()
        return await self._connect()

    async def _connect(self) -> _Connection:
        # A look-up cannot be interrupted, and a few dead names would fill any shared pool of
        # threads. So each service has a thread of its own, whose answer all its callers share.
        if self._lookup is None or self._lookup.done():
            self._lookup = asyncio.create_task(off_loop(_look_up, self.address))
        resolved = await asyncio.shield(self._lookup)
        if isinstance(resolved, OSError):
            raise OSError(str(resolved))
        ips, tls = resolved
        problem = OSError("the host has no address")
        for ip in ips:
            connecting = asyncio.get_running_loop().create_connection(
                lambda: _Connection(self._forget),
                ip,
                self.address.port,
                ssl=tls,
                server_hostname=self.address.host if tls else None,
            )
            try:
                return (await asyncio.wait_for(connecting, CONNECT_S))[1]
            except asyncio.TimeoutError:
                problem = OSError(f"there was no connection after {CONNECT_S:g} s")
            except OSError as error:
                problem = error
        raise problem

    async def _send(self, head: bytes, body: bytes) -> HttpReply:
        """Sends once. The service may have acted on a call that it did not answer."""
        connection = await self._connection()
        try:
            return await connection.send(head, body)
        finally:
            if connection.is_reusable:
                loop = asyncio.get_running_loop()
                self._idle[connection] = loop.call_later(IDLE_S, connection.close)
            else:
                connection.close()  # which is how HTTP/1.1 cancels a call

    def _forget(self, connection: _Connection) -> None:
        if timer := self._idle.pop(connection, None):
            timer.cancel()

    def _redirected(self, target: str, reply: HttpReply) -> str:
        """Where to send it again, if anywhere. It is never another scheme, host or port."""
        if reply.status not in (307, 308) or not (location := reply.headers.get(b"location")):
            return ""
        origin = f"{self.address.scheme}://{self.address.authority}"
        try:
            there = parse_url(urljoin(origin + target, location.decode()))
        except ValueError:
            return ""
        return there.target if f"{there.scheme}://{there.authority}" == origin else ""


def _look_up(address: ServiceAddress) -> _Resolved | OSError:
    """It returns its error, which asyncio would log if no caller were waiting any more."""
    try:
        found = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
        return [str(where[0]) for *_, where in found], _tls_context() if address.is_secure else None
    except OSError as error:
        return error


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
        raise OSError(f"its Content-Encoding is {coding[:40]!r}; expected gzip or deflate")
    try:
        is_small = len(reply.body) <= MAX_INFLATED_ON_LOOP
        body = inflated(reply.body, MAX_INFLATED_ON_LOOP) if is_small else None
        if body is None:
            body = await bulk.run(inflated, reply.body, MAX_REPLY_BYTES)
    except Error as error:
        raise OSError(error.args[1]) from error
    if body is None:
        raise _too_large()
    return HttpReply(reply.status, bytes(body), reply.headers)


@dataclass(slots=True)
class HttpReply:
    status: int
    body: bytes
    headers: dict[bytes, bytes]  # names are in lower case


class _Connection(asyncio.Protocol):
    """Carries one HTTP/1.1 call at a time. The `on_` methods are httptools' callbacks."""

    _transport: asyncio.Transport

    def __init__(self, on_lost: Callable[[_Connection], None]) -> None:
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
        is_framed = b"content-length" in self._headers or b"transfer-encoding" in self._headers
        if not self._has_begun:
            self._fail(OSError("the connection was closed before a reply"))
        elif self._status and exc is None and not is_framed:
            self._finish()
        else:
            self._fail(OSError("the connection was closed in the middle of the reply"))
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
            self._fail(OSError(f"the reply is not valid HTTP/1.1: {error}"))
        if self._other_bytes > _MAX_HEAD_BYTES:
            self._fail(OSError(f"the reply's headers are over {_MAX_HEAD_BYTES} bytes"))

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

    def _check_size(self, size: int) -> None:
        if size > MAX_REPLY_BYTES:
            self._fail(_too_large())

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


def _too_large() -> OSError:
    return OSError(f"the reply is longer than the limit of {MAX_REPLY_BYTES} bytes")
