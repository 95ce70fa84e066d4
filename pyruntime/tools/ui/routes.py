"""The routes of the live view. Nothing more is imported or read until somebody opens it."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import parse_qs

from pyruntime.frontends.http.messages import Reply, Request, error_reply, json_reply
from pyruntime.frontends.http.routing import Route
from pyruntime.frontends.port import Port
from pyruntime.options.access import Api
from pyruntime.options.fields import Options
from pyruntime.service import Service

if TYPE_CHECKING:
    from pyruntime.tools.ui.live.view import LiveView

# The page's own files say nothing about the server, and a browser could give no key for them.
_REQUIRED_APIS = (
    Api.HEALTH | Api.METADATA | Api.MODEL_CONFIG | Api.MODEL_REPOSITORY | Api.STATISTICS | Api.TRACE
)
_TYPES = {
    ".html": b"text/html; charset=utf-8",
    ".css": b"text/css; charset=utf-8",
    ".js": b"text/javascript; charset=utf-8",
    ".svg": b"image/svg+xml",
}
_HEADERS = (
    b"Content-Security-Policy: default-src 'none'; script-src 'self'; style-src 'self'; "
    b"img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    b"frame-ancestors 'none'; require-trusted-types-for 'script'\r\n"
    b"X-Content-Type-Options: nosniff\r\n"
    b"Cache-Control: no-store\r\n"
)


def ui_routes(service: Service, port: Port, options: Options) -> list[Route]:
    # The text of a request's error may quote its data, so it is only for the operator.
    is_private = port.is_loopback and not port.address.allowed_hosts
    has_key = port.address.has_key
    shows_errors = has_key(Api.TRACE) or (is_private and not has_key(Api.INFERENCE))

    @functools.cache
    def live_view() -> LiveView:
        from pyruntime.tools.ui.live.view import LiveView

        return LiveView(service, options)

    async def state(request: Request) -> Reply:
        query = parse_qs(request.url.partition(b"?")[2].decode(errors="replace"))
        name, version = (query.get(key, [""])[0] for key in ("model", "version"))
        snapshot = await live_view().snapshot(name, version)
        if not shows_errors:
            snapshot.replace_errors("The text is shown only if the trace API has a key.")
        reply = json_reply(snapshot)
        reply.headers += _HEADERS
        return reply

    return [
        # Every address is relative, so that a proxy may put the page under any path.
        (b"GET", b"/ui", Api.NONE, lambda _: Reply(307, headers=b"Location: ui/\r\n")),
        (b"GET", b"/ui/state", _REQUIRED_APIS, state),
        (b"GET", rb"/ui/([a-z]{1,30}\.(?:css|js|svg))?", Api.NONE, _file),
    ]


def _file(_: Request, name: str) -> Reply:
    path = Path(__file__).with_name("page") / (name or "index.html")
    if not path.is_file():
        return error_reply(404, f"Not Found: the page has no file {name!r}")
    return Reply(200, path.read_bytes(), b"Content-Type: %b\r\n" % _TYPES[path.suffix] + _HEADERS)
