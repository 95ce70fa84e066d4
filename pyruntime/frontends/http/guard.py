"""Access control for an HTTP port: checks each request's origin and its API's keys."""

from __future__ import annotations

from collections.abc import Callable

from pyruntime.frontends.access_keys import AccessKeys, missing_header
from pyruntime.frontends.http.messages import Reply, Request, error_reply
from pyruntime.frontends.http.origin_check import OriginCheck
from pyruntime.frontends.http.routing import Routes
from pyruntime.frontends.port import Port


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
