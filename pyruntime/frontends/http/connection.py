"""One HTTP/1.1 connection, whose requests are answered one at a time and in order."""

import asyncio
import re
from collections import deque
from collections.abc import Callable
from http import HTTPStatus

from pyruntime._core import BULK_READ_BYTES, ClientWait, StallDetector, StallVerdict, UnreadResponse
from pyruntime.frontends.http.compression import handle_encoded
from pyruntime.frontends.http.guard import guard
from pyruntime.frontends.http.messages import (
    BodyStream,
    HttpSettings,
    Pending,
    Reply,
    Request,
    error_reply,
    model_in_url,
)
from pyruntime.frontends.http.reader import RequestReader
from pyruntime.frontends.http.routing import Routes
from pyruntime.frontends.listener import Connection, Listener
from pyruntime.frontends.port import Port
from pyruntime.options.fields import Options
from pyruntime.service import Service

_PHRASES = {one.value: one.phrase.encode() for one in HTTPStatus}
# A graph passes on a remote step's status, which may be any three digits.
_STATUS_LINES = {n: b"HTTP/1.1 %d %b" % (n, _PHRASES.get(n, b"")) for n in range(100, 1000)}
_HEAD = b"%b\r\nContent-Length: %d\r\nConnection: %b\r\n%b\r\n"
_STREAM_HEAD = b"%b\r\n%bConnection: %b\r\n%b\r\n"
_MAX_JOINED_BYTES = 64 << 10  # a larger body is written after its head, rather than copied to it
_TLS_PIECE_BYTES = 1 << 20  # TLS says that the socket is full only at the write after it fills

_STALL_MESSAGES = {
    StallVerdict.STALLED: "the server is overloaded, and the body has stalled for 3 s",
    StallVerdict.SILENT: "no more of the request came for 60 s; is its Content-Length too large?",
}


class HttpConnection(Connection, asyncio.Protocol):
    def __init__(self, routes: Routes, listener: Listener, settings: HttpSettings) -> None:
        super().__init__(listener)
        self._routes = routes
        self._requests: deque[Request] = deque()  # the first is the one being answered
        self._reader = RequestReader(self._requests, settings)
        self._settings = settings
        self._unparsed = b""
        self._received_bytes = 0
        self._unread: UnreadResponse | None = None  # the reply that has filled the socket
        self._sender_watch: asyncio.Task[None] | None = None
        self._reader_watch: asyncio.Task[None] | None = None
        self._pending: Pending | None = None
        self._body_stream: BodyStream | None = None  # of the reply that is being streamed
        self._is_advance_due = False
        self._is_socket_full = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._regions = self.regions_of_client(self._settings.regions)

    def data_received(self, data: bytes) -> None:
        size = len(data)
        self._received_bytes += size
        if self._reader.is_done:
            self.discard_input()
        elif size <= BULK_READ_BYTES and not self._unparsed:
            self._reader.feed(data)
            self._advance()
        else:
            self._unparsed += data
            self._advance()
        if size > BULK_READ_BYTES:
            self.end_bulk_read()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._reader.close()
        self._release_reply()
        if self._sender_watch is not None:
            self._sender_watch.cancel()
        self._unparsed = b""
        self._requests.clear()
        if self._pending is not None:
            self._pending.cancel()
            self._pending = self._body_stream = None
        self._settings.engine.run_pass()  # so that the freed memory goes back to the system

    def pause_writing(self) -> None:
        self._is_socket_full = True
        if self._body_stream is not None:
            self._body_stream.pause()

    def resume_writing(self) -> None:
        self._is_socket_full = False
        self._release_reply()
        # The transport may be in the middle of one of our own writes.
        asyncio.get_running_loop().call_soon(self._resume)

    def drain(self) -> None:
        self._reader.stop()
        if self._reader.is_done and self._requests:
            self._requests[-1].keeps_alive = False
        elif self._reader.is_done and not self.is_finished:
            self.finish()

    def _resume(self) -> None:
        self._settings.engine.run_pass()  # so that the reply's memory goes back to the system
        if self._body_stream is not None and not self._is_socket_full:
            self._body_stream.resume()
        self._advance()

    def _advance(self) -> None:
        requests = self._requests
        if self._unparsed:
            self._parse_more()
        if requests and not (self._pending or self._is_socket_full or self._is_advance_due):
            request = requests[0]
            request.regions = self._regions
            if request.reservation is not None:
                # Only now, because an unread reply to its own client could have kept it waiting.
                request.reservation.mark_arrived()
            if b"content-encoding" in request.headers:
                outcome = handle_encoded(request, self._settings, self._routes.handle)
            else:
                outcome = request.refusal or self._routes.handle(request)
            if type(outcome) is Reply:
                self._send(outcome)
            else:
                self._pending = outcome
                outcome.start(self._respond)
        if self._reader.expects_continue and not requests:
            self._reader.expects_continue = False
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        # Reading goes on behind one request, because that is how we learn that its client left.
        if self.wants_input != (len(requests) <= 1 and not self._unparsed) and not self.is_finished:
            self.want_input(not self.wants_input)
        if self._reader.has_begun and self._sender_watch is None and not self.is_finished:
            self._sender_watch = asyncio.create_task(self._watch_sender())

    def _parse_more(self) -> None:
        """In pieces, because one read can hold thousands of pipelined requests."""
        reader = self._reader
        while self._unparsed and len(self._requests) <= 1 and not reader.is_done:
            size = max(BULK_READ_BYTES, reader.body_to_come)
            piece, self._unparsed = self._unparsed[:size], self._unparsed[size:]
            reader.feed(piece)
        if reader.is_done:
            self._unparsed = b""

    def _end_request(self, request: Request, size: int) -> None:
        """`size` bytes of its reply have just been written."""
        if request.reservation is not None:
            request.reservation.release()
        if self._is_socket_full:
            self._hold_reply(request, size)
        if (self._requests or self._unparsed) and not self._is_advance_due:
            self._is_advance_due = True  # the next waits until other connections have been served
            asyncio.get_running_loop().call_soon(self._advance_when_due)

    def _advance_when_due(self) -> None:
        self._is_advance_due = False
        self._advance()

    def _hold_reply(self, request: Request, size: int) -> None:
        """Counts a reply against the memory limit until the socket has taken it."""
        self._release_reply()
        size = max(size, self.transport.get_write_buffer_size())
        self._unread = UnreadResponse(self._settings.engine, *model_in_url(request), size)
        self._reader_watch = asyncio.create_task(self._watch_reader(self._unread))

    def _release_reply(self) -> None:
        if self._unread is not None and self._reader_watch is not None:
            self._unread.release()
            self._reader_watch.cancel()
            self._unread = self._reader_watch = None

    async def _watch_reader(self, unread: UnreadResponse) -> None:
        detector, stream = StallDetector(), self._body_stream
        while True:  # even after a half-close, which marks the transport as closing
            blocks = unread.has_blocked_others() | bool(stream and stream.has_blocked_others())
            verdict = detector.check(ClientWait.READ, -self.undelivered_bytes(), blocks)
            if verdict is not StallVerdict.KEEP:
                return self.transport.abort()
            await asyncio.sleep(detector.check_period_s(ClientWait.READ))

    async def _watch_sender(self) -> None:
        """Answers 408 if a request stops arriving. One task covers many that each come in time."""
        detector = StallDetector()
        while True:
            await asyncio.sleep(detector.check_period_s(ClientWait.SEND))
            if not (self._reader.has_begun and self.wants_input):
                break
            blocks = self._reader.has_blocked_others()
            verdict = detector.check(ClientWait.SEND, self._received_bytes, blocks)
            if verdict is not StallVerdict.KEEP:
                self._reader.give_up(error_reply(408, _STALL_MESSAGES[verdict]))
                self._advance()
                break
        self._sender_watch = None

    def _respond(self, reply: Reply) -> None:
        if reply.more is None and self._body_stream is None:
            self._send(reply)
        else:
            self._stream(reply)
        if reply.more is None:
            self._pending = None
            self._advance()

    def _stream(self, reply: Reply) -> None:
        request = self._requests[0]
        pieces: list[bytes | memoryview] = []
        if self._body_stream is None:
            pieces.append(_stream_head(request, reply))
        self._body_stream = reply.more
        if not request.takes_chunks:
            pieces.append(reply.body)
        elif reply.body:
            pieces += (b"%x\r\n" % len(reply.body), reply.body, b"\r\n")
        if request.takes_chunks and reply.more is None:
            pieces.append(b"0\r\n\r\n")
        self.write(b"".join(pieces))
        if reply.more is not None:
            if self._is_socket_full:
                self._hold_reply(request, len(reply.body))
        else:
            self._end_request(self._requests.popleft(), len(reply.body))
            if not (request.keeps_alive and request.takes_chunks):
                self._reader.is_done = True
                self._requests.clear()
                self.finish()

    def _send(self, reply: Reply) -> None:
        request = self._requests.popleft()
        connection = b"keep-alive" if request.keeps_alive else b"close"
        head = _HEAD % (_STATUS_LINES[reply.status], len(reply.body), connection, reply.headers)
        if request.method == b"HEAD":
            self.write(head)
        elif len(reply.body) <= _MAX_JOINED_BYTES:
            self.write(head + reply.body)
        else:
            self.write(head)
            self._write_large(reply.body)
        if (
            request.reservation is not None
            or self._is_socket_full
            or self._requests
            or self._unparsed
        ):
            self._end_request(request, len(reply.body))
        if not request.keeps_alive:
            self.finish()

    def _write_large(self, body: bytes | memoryview) -> None:
        step = len(body) if self.transport.can_write_eof() else _TLS_PIECE_BYTES
        for start in range(0, len(body), step):
            self.write(memoryview(body)[start : start + step])


def http_listener(
    port: Port,
    options: Options,
    service: Service,
    routes: Routes,
    forwarded: re.Pattern[str] | None = None,
    connect: Callable[[Routes, Listener, HttpSettings], HttpConnection] = HttpConnection,
) -> Listener:
    limit, refusal = options.http_max_input_bytes, guard(port, routes)
    settings = HttpSettings(service.engine, limit, forwarded, refusal, service.regions)
    return Listener(port, lambda listener: connect(routes, listener, settings))


def _stream_head(request: Request, reply: Reply) -> bytes:
    """Without chunks, the body ends when the connection does."""
    framing = b"Transfer-Encoding: chunked\r\n" if request.takes_chunks else b""
    connection = b"keep-alive" if request.keeps_alive and request.takes_chunks else b"close"
    return _STREAM_HEAD % (_STATUS_LINES[reply.status], framing, connection, reply.headers)
