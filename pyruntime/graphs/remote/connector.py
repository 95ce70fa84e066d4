"""Resolves a host and connects to it. A slow DNS look-up delays no other address."""

from __future__ import annotations

import asyncio
import functools
import socket
import ssl
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from pyruntime.graphs.remote.address import ServiceAddress

P = TypeVar("P", bound=asyncio.Protocol)

CONNECT_S = 10.0  # for each of a host's addresses, with the TLS handshake

_Resolved = tuple[list[str], ssl.SSLContext | None]  # the host's IP addresses


class Connector:
    def __init__(self, address: ServiceAddress) -> None:
        self._address = address
        self._lookup: asyncio.Future[_Resolved | OSError] | None = None

    async def connect(self, make_protocol: Callable[[], P]) -> P:
        """Raises OSError."""
        ips, tls = await self._resolve()
        problem = OSError("the host has no address")
        for ip in ips:
            connecting = asyncio.get_running_loop().create_connection(
                make_protocol,
                ip,
                self._address.port,
                ssl=tls,
                server_hostname=self._address.host if tls else None,
            )
            try:
                return (await asyncio.wait_for(connecting, CONNECT_S))[1]
            except asyncio.TimeoutError:
                problem = OSError(f"there was no connection after {CONNECT_S:g} s")
            except OSError as error:
                problem = error
        raise problem

    async def _resolve(self) -> _Resolved:
        # A lookup cannot be interrupted, and a few dead names would fill any shared pool of
        # threads. So each address has a thread of its own, whose answer all its callers share.
        if self._lookup is None or self._lookup.done():
            answer: Future[_Resolved | OSError] = Future()
            self._lookup = asyncio.wrap_future(answer)
            threading.Thread(target=self._look_up, args=(answer,), daemon=True).start()
        resolved = await asyncio.shield(self._lookup)
        if isinstance(resolved, OSError):
            raise OSError(str(resolved))
        return resolved

    def _look_up(self, answer: Future[_Resolved | OSError]) -> None:
        try:
            found = socket.getaddrinfo(self._address.host, None, type=socket.SOCK_STREAM)
            tls = _tls_context() if self._address.is_secure else None
        except OSError as error:
            answer.set_result(error)
        else:
            answer.set_result(([str(where[0]) for *_, where in found], tls))


@functools.cache
def _tls_context() -> ssl.SSLContext:
    return ssl.create_default_context()  # which reads every trusted certificate from the disk
