"""One HTTP/1.1 connection, whose requests are answered one at a time and in order."""

from __future__ import annotations

import asyncio
from collections import deque
from http import HTTPStatus

from pyruntime.frontends.http.messages import Pending, Reply, Request
from pyruntime.frontends.http.reader import RequestReader
from pyruntime.frontends.http.routing import Routes
from pyruntime.frontends.listener import Connection, Listener

_STATUS_LINES = {one.value: f"HTTP/1.1 {one.value} {one.phrase}".encode() for one in HTTPStatus}
_HEAD = b"%b\r\nContent-Length: %d\r\nConnection: %b\r\n%b\r\n"
_MAX_JOINED_BYTES = 64 << 10  # a larger body is written after its head, rather than copied to it


class HttpConnection(Connection, asyncio.Protocol):
    def __init__(self, routes: Routes, listener: Listener) -> None:
        super().__init__(listener)
        self._routes = routes
        self._requests: deque[Request] = deque()  # the first is the one being answered
        self._reader = RequestReader(self._requests)
        self._pending: Pending | None = None
        self._is_reading = True
        self._is_socket_full = False

    def data_received(self, data: bytes) -> None:
        if self._reader.is_done:
            self.discard_input()
        else:
            self._reader.feed(data)
            self._advance()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._reader.close()
        self._requests.clear()
        if self._pending is not None:
            self._pending.cancel()
            self._pending = None

    def pause_writing(self) -> None:
        self._is_socket_full = True

    def resume_writing(self) -> None:
        self._is_socket_full = False
        # The transport may be in the middle of one of our own writes.
        asyncio.get_running_loop().call_soon(self._advance)

    def drain(self) -> None:
        self._reader.stop()
        if self._reader.is_done and self._requests:
            self._requests[-1].keeps_alive = False
        elif self._reader.is_done and not self.is_finished:
            self.finish()

    def _advance(self) -> None:
        requests = self._requests
        while requests and self._pending is None and not self._is_socket_full:
            outcome = requests[0].refusal or self._routes.handle(requests[0])
            if isinstance(outcome, Reply):
                self._send(outcome)
            else:
                self._pending = outcome
                outcome.start(self._respond)
        if self._reader.expects_continue and not requests:
            self._reader.expects_continue = False
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        # Reading goes on behind one request, because that is how we learn that its client left.
        if self._is_reading != (len(requests) <= 1) and not self.transport.is_closing():
            self._is_reading = not self._is_reading
            if self._is_reading:
                self.transport.resume_reading()
            else:
                self.transport.pause_reading()

    def _respond(self, reply: Reply) -> None:
        self._pending = None
        self._send(reply)
        self._advance()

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
            self.write(reply.body)
        if not request.keeps_alive:
            self.finish()
