"""Access control for an HTTP port: checks each request's origin and its API's keys."""

from __future__ import annotations

import re
import socket
from collections.abc import Iterable

from pyruntime.frontends.access_keys import AccessKeys, missing_header
from pyruntime.frontends.http.messages import Reply, Request, error_reply, quoted
from pyruntime.frontends.http.routing import Routes
from pyruntime.frontends.port import Port
from pyruntime.options.access import Api

# Addresses, and the names that nobody can register: those with no dot, and reserved ones.
_UNREGISTRABLE = (rb"[0-9.]+", rb"\[[0-9a-f:.]+\]", rb"[^.:]*", rb"[^:]*\.(?:localhost|internal)")
_ADVICE = "if that site is yours, start the server with --http-allowed-host=NAME"


class Guard:
    """A session asks this about a request's head, unless the attributes show that it need not."""

    def __init__(self, port: Port, routes: Routes) -> None:
        self._routes = routes
        self._origin = OriginCheck(port)
        self._keys = AccessKeys(port.address.restrictions)
        self.checks_origin = self._origin.is_limited
        self.secret_names = self._keys.headers  # the session then takes these out of the request
        self.restricts_inference = bool(self._keys.needed_for(Api.INFERENCE))

    def refusal(self, request: Request) -> Reply | None:
        if (refusal := self._origin.refusal(request)) is not None or not self.secret_names:
            return refusal
        api = self._routes.api_of(request)
        if isinstance(api, Reply):
            return api
        if header := missing_header(self._keys.needed_for(api), request.headers):
            return error_reply(403, f"This API is restricted, expecting header '{header}'")
        return None


class OriginCheck:
    """Keeps other sites' web pages away from a port that a browser on this host can reach.

    A page can send requests to any address, and they carry its Origin. It can read the answers only
    by pointing its own name at this host (DNS rebinding), and then they carry that name as Host.
    """

    def __init__(self, port: Port) -> None:
        address = port.address
        # A port that was opened to other hosts has names and proxies that only its owner knows.
        is_limited = port.is_loopback or bool(address.allowed_hosts)
        self.is_limited = is_limited and "*" not in address.allowed_hosts
        allowed = _escaped(address.allowed_hosts)
        own = _escaped((address.host, socket.gethostname()))
        # With TLS, a browser has checked the name against the certificate.
        hosts = [rb".*"] if address.tls and not allowed else [*_UNREGISTRABLE, *own, *allowed]
        self._is_own_host = _authority(b"", hosts).fullmatch
        self._is_allowed_origin = _authority(b"https?://", allowed or [rb"(?!)"]).fullmatch

    def refusal(self, request: Request) -> Reply | None:
        if not self.is_limited:
            return None
        headers = request.headers
        host = headers.get(b"host", b"")
        if not self._is_own_host(host):
            found = f"the request has Host {quoted(host)}"
            return error_reply(403, f"{found}, which is not a name of this server; {_ADVICE}")
        if b"origin" not in headers:
            return None
        origin = headers[b"origin"]
        if (
            origin.partition(b"://")[2] == host != b""
            # The page's own server is a proxy that changes Host. No script can set this header.
            or headers.get(b"sec-fetch-site", b"") == b"same-origin"
            or self._is_allowed_origin(origin)
        ):
            return None
        found = f"the request has Origin {quoted(origin)}"
        return error_reply(403, f"{found}, and no other site's page may use this server; {_ADVICE}")


def _escaped(names: Iterable[str]) -> list[bytes]:
    return [re.escape(name.encode(errors="replace")) for name in names]


def _authority(scheme: bytes, hosts: list[bytes]) -> re.Pattern[bytes]:
    return re.compile(rb"%b(?:%b)(?::[0-9]*)?" % (scheme, b"|".join(hosts)), re.IGNORECASE)
