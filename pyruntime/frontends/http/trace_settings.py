"""The routes of the trace-settings extension."""

from __future__ import annotations

from typing import Any

import msgspec

from pyruntime._core import Code, Error
from pyruntime.frontends.http.messages import Reply, Request, json_reply
from pyruntime.frontends.http.routing import Handler
from pyruntime.service import Service

_PATH = rb"/v2(?:/models/([^/?]+))?/trace/setting"
_MAX_BODY_BYTES = 64 << 10


def trace_routes(service: Service) -> list[tuple[bytes, bytes, Handler]]:
    def read(_: Request, model: str) -> Reply:
        return json_reply(service.trace_settings(model, {}))

    def update(request: Request, model: str) -> Reply:
        return json_reply(service.trace_settings(model, _changes(request.body)))

    return [(b"GET", _PATH, read), (b"POST", _PATH, update)]


def _changes(body: bytearray) -> dict[str, Any]:
    expected = 'expected trace settings such as {"trace_rate": "100"}'
    if len(body) > _MAX_BODY_BYTES:
        raise Error(Code.INVALID_ARGUMENT, f"{expected}; found {len(body)} bytes")
    try:
        return msgspec.json.decode(body or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Error(Code.INVALID_ARGUMENT, f"{expected}: {error}") from error
