"""An endpoint's TCP port. It is bound at launch, to fail fast, and listens only once started.

Clients whose host has vanished are found from what TCP knows of them. TCP_USER_TIMEOUT would do
that alone, but it also ends a live client that pauses its reading.
"""

import ipaddress
import socket
import struct
from typing import Protocol

from pyruntime.frontends.tls import server_context
from pyruntime.options.fields import Address

SILENCE_S = 20  # how long a client's host may acknowledge nothing

_PROBE_AFTER_S = 10
_PROBES = 5
_TCP_INFO = struct.Struct("2x B B 52x I")  # tcpi_retransmits, tcpi_probes, tcpi_last_ack_recv


class PortError(Exception):
    def __init__(self, address: Address, cause: Exception) -> None:
        name = address.endpoint
        super().__init__(
            f"cannot listen for {name} on {_location(address.host, address.port)}: "
            f"{getattr(cause, 'strerror', None) or cause}; "
            f"choose another --{name}-port or --{name}-address"
        )


class Port:
    def __init__(self, address: Address) -> None:
        """Raises PortError or ConfigError."""
        self.address = address
        self.tls = server_context(address.endpoint, address.tls) if address.tls else None
        try:
            self._socket = _bind(address)
        except (OSError, UnicodeError) as error:
            raise PortError(address, error) from error
        host, number, *_ = self._socket.getsockname()
        self.host: str = host
        self.number: int = number
        self.endpoint = address.endpoint
        self.location = _location(host, number)
        self.is_loopback = ipaddress.ip_address(host).is_loopback

    def listen(self) -> socket.socket:
        """The caller takes the socket over. Fails if someone else began to listen meanwhile."""
        try:
            self._socket.listen(socket.SOMAXCONN)
        except OSError as error:
            raise PortError(self.address, error) from error
        return socket.socket(fileno=self._socket.detach())

    def release(self) -> None:
        self._socket.close()


class Endpoint(Protocol):
    port: Port

    async def start(self) -> None:
        """Begins to serve. Raises PortError."""

    async def drain(self) -> None:
        """Stops accepting, and returns once every admitted request has been answered."""

    async def close(self) -> None:
        """Drops whatever is left."""


def _bind(address: Address) -> socket.socket:
    # A name with both kinds of address, such as localhost, gets its IPv4 one.
    found = socket.getaddrinfo(address.host.strip("[]"), address.port, type=socket.SOCK_STREAM)
    family, kind, _, _, target = min(found, key=lambda one: one[0] != socket.AF_INET)
    bound = socket.socket(family, kind)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, address.is_shared)
        _probe_when_idle(bound)
        bound.bind(target)
    except OSError:
        bound.close()
        raise
    return bound


def _location(host: str, number: int) -> str:
    return f"[{host.strip('[]')}]:{number}" if ":" in host else f"{host}:{number}"


def _probe_when_idle(listening: socket.socket) -> None:
    """The kernel then ends a connection that is idle and gone. Accepted sockets inherit this."""
    listening.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    interval_s = (SILENCE_S - _PROBE_AFTER_S) // _PROBES
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_AFTER_S)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, interval_s)
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)


def has_vanished(connection: socket.socket, silence_s: float) -> bool:
    """For a connection with unacknowledged bytes, which the kernel would resend for 15 minutes."""
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    retransmits, probes, silent_ms = _TCP_INFO.unpack(info)
    return bool(max(retransmits, probes) > 2 and silent_ms > silence_s * 1000)
