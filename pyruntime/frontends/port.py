"""An endpoint's TCP port. It is bound at launch, to fail fast, and listens only once started."""

from __future__ import annotations

import ipaddress
import socket

from pyruntime.frontends.dead_peers import probe_when_idle
from pyruntime.frontends.tls import server_context
from pyruntime.options.fields import Address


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


def _bind(address: Address) -> socket.socket:
    # A name with both kinds of address, such as localhost, gets its IPv4 one.
    found = socket.getaddrinfo(address.host.strip("[]"), address.port, type=socket.SOCK_STREAM)
    family, kind, _, _, target = min(found, key=lambda one: one[0] != socket.AF_INET)
    bound = socket.socket(family, kind)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, address.is_shared)
        probe_when_idle(bound)
        bound.bind(target)
    except OSError:
        bound.close()
        raise
    return bound


def _location(host: str, number: int) -> str:
    return f"[{host.strip('[]')}]:{number}" if ":" in host else f"{host}:{number}"
