"""Who may use a port: a client with the keys of a route's API, and no stranger's web page."""

from __future__ import annotations

from pyruntime.frontends.access_keys import Keys, missing_header
from pyruntime.frontends.http.messages import Reply, Request, error_reply
from pyruntime.frontends.http.origin_check import Sites
from pyruntime.frontends.http.routing import Routes
from pyruntime.frontends.port import Port


class Guard:
    def __init__(self, port: Port, routes: Routes) -> None:
        self._sites = Sites(port)
        self._keys = Keys(port.address.restrictions)
        self._routes = routes

    def refusal(self, request: Request) -> Reply | None:
        """Judges a request by its head alone, and takes the keys out of it."""
        refusal = self._sites.refusal(request.headers)
        if refusal is not None or not self._keys.headers:
            return refusal
        shown = _take_secrets(request, self._keys.headers)
        api = self._routes.api_of(request)
        if isinstance(api, Reply):
            return api
        if header := missing_header(self._keys.needed_for(api), shown):
            return error_reply(403, f"This API is restricted, expecting header '{header}'")
        return None


def _take_secrets(request: Request, names: frozenset[bytes]) -> dict[bytes, bytes]:
    if request.forwarded:
        request.forwarded = tuple(one for one in request.forwarded if one[0].lower() not in names)
    if request.replaced:
        request.replaced = [one for one in request.replaced if one[0] not in names]
    return {name: request.headers.pop(name, b"").rstrip() for name in names}
