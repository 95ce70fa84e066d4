"""A listening socket on the event loop, and the base class of its HTTP or native gRPC connections.

They share the loop fairly among connections, drop dead peers, and close without losing a reply.
"""

from __future__ import annotations

import abc
import asyncio
import fcntl
import socket
import sys
import termios
from collections.abc import Callable
from typing import Any, cast

from pyruntime._core import ReadFairness, SharedRegions
from pyruntime.frontends.port import SILENCE_S, Port, has_vanished

_LINGER_S = 0.5  # a finished connection closes once it has been quiet for this long
_MAX_DISCARD_S = 10.0  # or after this long, if the client will not stop sending
_PEER_CHECK_S = 2.0
_SILENCE_AT_SHUTDOWN_S = 5.0
# A connection closes only once its answers have arrived, so the client's goodbye is not needed.
_TLS_TIMEOUTS: dict[str, Any] = {"ssl_handshake_timeout": 10.0, "ssl_shutdown_timeout": _LINGER_S}


class Listener:
    def __init__(self, port: Port, connect: Callable[[Listener], Connection]) -> None:
        self.port = port
        self._fairness: ReadFairness[Connection] = ReadFairness(port.tls is not None)
        self._is_round_ending = False
        self._connect = connect
        self._server: asyncio.Server | None = None
        self._connections: set[Connection] = set()
        self._is_draining = False
        self._emptied = asyncio.Event()
        self._is_checking_peers = False

    async def start(self) -> None:
        tls = {"ssl": self.port.tls, **_TLS_TIMEOUTS} if self.port.tls else {}
        self._server = await asyncio.get_running_loop().create_server(
            lambda: self._connect(self), sock=self.port.listen(), backlog=socket.SOMAXCONN, **tls
        )

    async def drain(self) -> None:
        self._stop_accepting()
        for connection in list(self._connections):
            connection.drain()
        await self._wait_until_empty()

    async def close(self) -> None:
        self._stop_accepting()
        for connection in list(self._connections):
            connection.transport.abort()
        await self._wait_until_empty()

    def add(self, connection: Connection) -> None:
        self._connections.add(connection)
        self._fairness.on_accept()
        if not self._is_checking_peers:
            self._check_peers_later()
        if self._is_draining:  # it was accepted just before
            connection.transport.abort()

    def remove(self, connection: Connection) -> None:
        self._connections.discard(connection)
        if not self._connections:
            self._emptied.set()

    def may_go_on(self, connection: Connection, nbytes: int) -> bool:
        """After a bulk read or write. If not, its `resume_bulk` is called in a later round."""
        self._end_round_soon()
        return self._fairness.may_go_on(connection, nbytes)

    def _end_round_soon(self) -> None:
        if not self._is_round_ending:
            self._is_round_ending = True
            asyncio.get_running_loop().call_soon(self._end_round)

    def _end_round(self) -> None:
        self._is_round_ending = False
        resumed = self._fairness.end_round()
        if self._fairness.is_in_round:
            self._end_round_soon()
        for connection in resumed:
            connection.resume_bulk()

    def _check_peers_later(self) -> None:
        self._is_checking_peers = bool(self._connections)
        if self._is_checking_peers:
            asyncio.get_running_loop().call_later(_PEER_CHECK_S, self._check_peers)

    def _check_peers(self) -> None:
        self._check_peers_later()
        silence_s = _SILENCE_AT_SHUTDOWN_S if self._is_draining else SILENCE_S
        for transport in [connection.transport for connection in self._connections]:
            if not transport.is_closing() and has_vanished(
                transport.get_extra_info("socket"), silence_s
            ):
                transport.abort()

    def _stop_accepting(self) -> None:
        self._is_draining = True
        self.port.release()
        if self._server is not None:
            self._server.close()

    async def _wait_until_empty(self) -> None:
        while self._connections:
            self._emptied.clear()
            await self._emptied.wait()


class Connection(asyncio.BaseProtocol, abc.ABC):
    transport: asyncio.Transport

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self.is_finished = False
        self.wants_input = True
        self._may_read = True  # as far as fairness goes
        self._is_client_sending = False

    @abc.abstractmethod
    def drain(self) -> None:
        """Takes no new request, and calls `finish` once the admitted ones are answered."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)
        self._listener.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_finished = True
        self._listener.remove(self)

    def eof_received(self) -> bool:
        """The client has left, so the transport closes."""
        return False

    def regions_of_client(self, regions: SharedRegions | None) -> SharedRegions | None:
        if regions is None:
            return None
        # A client that has left already has no address.
        client = self.transport.get_extra_info("peername") or ("", 0)
        server = self.transport.get_extra_info("sockname") or ("", 0)
        return regions.for_client(client[:2], server[:2], not self._listener.port.is_loopback)

    def write(self, data: bytes | memoryview) -> None:
        if not self.transport.is_closing():
            self.transport.write(data)

    def want_input(self, wants_input: bool) -> None:
        self.wants_input = wants_input
        if self.transport.is_closing():
            return
        if wants_input and self._may_read:
            self.transport.resume_reading()
        else:
            self.transport.pause_reading()

    def count_bulk(self, nbytes: int) -> bool:
        """After a bulk read or write. If false, reading pauses, and writing should, for a while."""
        if self._may_read and not self._listener.may_go_on(self, nbytes):
            self._may_read = False
            self.want_input(self.wants_input)
        return self._may_read

    def resume_bulk(self) -> None:
        self._may_read = True
        self.want_input(self.wants_input)

    def finish(self) -> None:
        """Ends the connection after what has been written.

        Closing a socket that has unread input resets it, and the client loses the answers that it
        has not read yet. So only our half closes now, and further input is for `discard_input`.
        """
        self.is_finished = True
        if not self.transport.is_closing():
            self.want_input(True)
            if self.transport.can_write_eof():  # TLS closes both halves or none
                self.transport.write_eof()
            loop = asyncio.get_running_loop()
            loop.call_later(_LINGER_S, self._linger, loop.time() + _MAX_DISCARD_S)

    def abort(self) -> None:
        self.is_finished = True
        self.transport.abort()

    def discard_input(self) -> None:
        self._is_client_sending = True

    def _linger(self, deadline: float) -> None:
        if self.transport.is_closing():
            return
        loop = asyncio.get_running_loop()
        if self.undelivered_bytes() or (self._is_client_sending and loop.time() < deadline):
            self._is_client_sending = False
            loop.call_later(_LINGER_S, self._linger, deadline)
        else:
            self.transport.close()

    def undelivered_bytes(self) -> int:
        own = self.transport.get_extra_info("socket")
        if own is None or own.fileno() < 0:  # `connection_lost` is about to be called
            return 0
        unacked = fcntl.ioctl(own.fileno(), termios.TIOCOUTQ, bytes(4))
        return self.transport.get_write_buffer_size() + int.from_bytes(unacked, sys.byteorder)
