"""Connects a socket of the event loop to a C++ HTTP/1.1 session, and runs the routes that the
session does not serve itself.
"""

import asyncio
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

from pyruntime._core import Engine, HttpEndpoint, HttpSession, Reservation, SharedRegions
from pyruntime.frontends.http.compression import Compressing, handle_encoded
from pyruntime.frontends.http.guard import Guard
from pyruntime.frontends.http.messages import Body, BodyStream, Pending, Reply, Request
from pyruntime.frontends.http.routing import Routes
from pyruntime.frontends.listener import Connection, Listener
from pyruntime.frontends.port import Port
from pyruntime.options.fields import Options
from pyruntime.service import Service

_Pairs = Sequence[tuple[bytes, bytes]]


class TimeLimits(NamedTuple):
    """A connection ends when a request takes `read_s` to arrive, or none begins for `idle_s`."""

    read_s: float | None = None
    idle_s: float | None = None


@dataclass(frozen=True, slots=True)
class _Settings:
    """What all connections of one port share."""

    engine: Engine
    endpoint: HttpEndpoint
    routes: Routes
    guard: Guard
    max_body_bytes: int  # as sent, and again once it is decompressed
    forward_pattern: re.Pattern[str] | None  # finds the headers that become parameters
    regions: SharedRegions | None  # None where shared memory is off
    time_limits: Callable[[], TimeLimits]


class HttpConnection(Connection, asyncio.BufferedProtocol):
    """csrc/frontend/http/session.h says when the session calls each method."""

    def __init__(self, settings: _Settings, listener: Listener) -> None:
        super().__init__(listener)
        self._settings = settings
        self._session = session = HttpSession(settings.engine, settings.endpoint)
        # The loop calls these two directly, so that a read runs no Python code.
        vars(self).update(get_buffer=session.get_buffer, buffer_updated=session.buffer_updated)
        self._request: Request | None = None  # the one that a route is answering
        self._pending: Pending | None = None
        self._stream: BodyStream | None = None  # of the reply that is being streamed
        self._has_client_left = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._regions = self.regions_of_client(self._settings.regions)
        self._session.open(self, self._regions, *self._settings.time_limits())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._cancel()
        self._session.close()

    def eof_received(self) -> bool:
        """A reply that has begun is still delivered. TLS cannot stay half open for that."""
        self._has_client_left, self.wants_input = True, False
        self._cancel()
        return self._session.on_eof(not self.transport.can_write_eof())

    def pause_writing(self) -> None:
        self._session.set_socket_full(True)

    def resume_writing(self) -> None:
        self._session.set_socket_full(False)
        self.resume_soon()  # the transport may be in the middle of one of the session's writes

    def resume_bulk(self) -> None:
        super().resume_bulk()
        self._session.resume()

    def resume_soon(self) -> None:
        asyncio.get_running_loop().call_soon(self._session.resume)

    def drain(self) -> None:
        self._session.drain()

    def finish(self) -> None:
        if self._has_client_left:
            self.transport.close()
        super().finish()

    def refusal(
        self, method: bytes, url: bytes, headers: dict[bytes, bytes], replaced: _Pairs
    ) -> Reply | None:
        return self._settings.guard.refusal(Request(method, url, headers, replaced))

    def forwards(self, name: str) -> bool:
        pattern = self._settings.forward_pattern
        return pattern is not None and pattern.search(name) is not None

    def serve(
        self,
        head: tuple[bytes, bytes, dict[bytes, bytes], _Pairs],
        body: Body,
        forwarded: _Pairs,
        reservation: Reservation,
    ) -> None:
        settings = self._settings
        self._request = request = Request(*head, body, forwarded, reservation, self._regions)
        handle = settings.routes.handle
        if b"content-encoding" in request.headers:
            self._start(handle_encoded(request, settings.engine, settings.max_body_bytes, handle))
        else:
            self._start(handle(request))

    def compress(
        self, status: int, body: bytes | memoryview, headers: bytes, coding: bytes
    ) -> None:
        self._start(Compressing(Reply(status, body, headers), coding))

    def resume_stream(self) -> None:
        if self._stream is not None:
            self._stream.resume()

    def has_stream_blocked_others(self) -> bool:
        return self._stream is not None and self._stream.has_blocked_others()

    def _start(self, outcome: Reply | Pending) -> None:
        if type(outcome) is Reply:
            self._respond(outcome)
        else:
            self._pending = outcome
            outcome.start(self._respond)

    def _respond(self, reply: Reply) -> None:
        url = self._request.url if self._request else b""  # a route may have passed it on
        self._stream = stream = reply.more
        if stream is None:
            self._forget_request()
        if self._session.respond(reply, stream is not None, url) and stream is not None:
            stream.pause()

    def _cancel(self) -> None:
        if self._pending is not None:
            self._pending.cancel()
        self._forget_request()

    def _forget_request(self) -> None:
        if self._request is not None:  # a traceback may keep it until a full GC
            self._request.reservation.release()
        self._request = self._pending = self._stream = None


def http_listener(
    port: Port,
    options: Options,
    service: Service,
    routes: Routes,
    forwarded: re.Pattern[str] | None = None,
    time_limits: Callable[[], TimeLimits] = TimeLimits,
    serves_inference: bool = False,
) -> Listener:
    """With `serves_inference`, sessions answer V2's infer route without asking `routes`."""
    limit, guard = options.http_max_input_bytes, Guard(port, routes)
    endpoint = HttpEndpoint(
        max_body_bytes=limit,
        is_encrypted=port.tls is not None,
        serves_inference=serves_inference,
        forwards_headers=forwarded is not None,
        checks_origin=guard.checks_origin,
        secret_names=list(guard.secret_names),
        restricts_inference=guard.restricts_inference,
        phrases={one.value: one.phrase for one in HTTPStatus},
    )
    settings = _Settings(
        service.engine, endpoint, routes, guard, limit, forwarded, service.regions, time_limits
    )
    return Listener(port, lambda listener: HttpConnection(settings, listener))
