"""Access control for an HTTP port: checks each request's origin and its API's keys."""

from __future__ import annotations

import re
import socket
from collections.abc import Callable, Iterable

from pyruntime.frontends.access_keys import AccessKeys, missing_header
from pyruntime.frontends.http.messages import Reply, Request, error_reply, quoted
from pyruntime.frontends.http.routing import Routes
from pyruntime.frontends.port import Port

# Addresses, and the names that nobody can register: those with no dot, and reserved ones.
_UNREGISTRABLE = (rb"[0-9.]+", rb"\[[0-9a-f:.]+\]", rb"[^.:]*", rb"[^:]*\.(?:localhost|internal)")
_ADVICE = "if that site is yours, start the server with --http-allowed-host=NAME"


def guard(port: Port, routes: Routes) -> Callable[[Request], Reply | None]:
    """Returns the function that refuses a request by its head, and removes the keys from it."""
    check_origin = OriginCheck(port).refusal
    keys = AccessKeys(port.address.restrictions)

    def check_origin_and_keys(request: Request) -> Reply | None:
        if (refusal := check_origin(request)) is not None:
            return refusal
        given = _take_secrets(request, keys.headers)
        api = routes.api_of(request)
        if isinstance(api, Reply):
            return api
        if header := missing_header(keys.needed_for(api), given):
            return error_reply(403, f"This API is restricted, expecting header '{header}'")
        return None

    return check_origin_and_keys if keys.headers else check_origin


def _take_secrets(request: Request, names: frozenset[bytes]) -> dict[bytes, bytes]:
    if request.forwarded:
        request.forwarded = tuple(one for one in request.forwarded if one[0].lower() not in names)
    if request.replaced:
        request.replaced = [one for one in request.replaced if one[0] not in names]
    return {name: request.headers.pop(name, b"").rstrip() for name in names}


class OriginCheck:
    """Keeps other sites' web pages away from a port that a browser on this host can reach.

    A page can send requests to any address, and they carry its Origin. It can read the answers only
    by pointing its own name at this host (DNS rebinding), and then they carry that name as Host.
    """

    def __init__(self, port: Port) -> None:
        address = port.address
        # A port that was opened to other hosts has names and proxies that only its owner knows.
        is_limited = port.is_loopback or bool(address.allowed_hosts)
        self._is_limited = is_limited and "*" not in address.allowed_hosts
        allowed = _escaped(address.allowed_hosts)
        own = _escaped((address.host, socket.gethostname()))
        # With TLS, a browser has checked the name against the certificate.
        hosts = [rb".*"] if address.tls and not allowed else [*_UNREGISTRABLE, *own, *allowed]
        self._is_own_host = _authority(b"", hosts).fullmatch
        self._is_allowed_origin = _authority(b"https?://", allowed or [rb"(?!)"]).fullmatch
        self._last_host = b""  # the last that was accepted, which most requests repeat

    def refusal(self, request: Request) -> Reply | None:
        if not self._is_limited:
            return None
        headers = request.headers
        host = headers.get(b"host", b"").rstrip()
        if host != self._last_host and not self._is_own_host(host):
            found = f"the request has Host {quoted(host)}"
            return error_reply(403, f"{found}, which is not a name of this server; {_ADVICE}")
        self._last_host = host
        if b"origin" not in headers:
            return None
        origin = headers[b"origin"].rstrip()
        if (
            origin.partition(b"://")[2] == host != b""
            # The page's own server is a proxy that changes Host. No script can set this header.
            or headers.get(b"sec-fetch-site", b"").rstrip() == b"same-origin"
            or self._is_allowed_origin(origin)
        ):
            return None
        found = f"the request has Origin {quoted(origin)}"
        return error_reply(403, f"{found}, and no other site's page may use this server; {_ADVICE}")


def _escaped(names: Iterable[str]) -> list[bytes]:
    return [re.escape(name.encode(errors="replace")) for name in names]


def _authority(scheme: bytes, hosts: list[bytes]) -> re.Pattern[bytes]:
    return re.compile(rb"%b(?:%b)(?::[0-9]*)?" % (scheme, b"|".join(hosts)), re.IGNORECASE)
