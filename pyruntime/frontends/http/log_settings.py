"""The routes of the log-settings extension."""

from __future__ import annotations

from typing import Any

import msgspec

from pyruntime._core import Code, Error
from pyruntime.frontends.http.messages import Reply, Request, json_reply
from pyruntime.telemetry import log_settings

_MAX_BODY_BYTES = 64 << 10


def _update(request: Request) -> Reply:
    expected = 'expected log settings such as {"log_verbose_level": 1}'
    if len(request.body) > _MAX_BODY_BYTES:
        raise Error(Code.INVALID_ARGUMENT, f"{expected}; found {len(request.body)} bytes")
    try:
        changes = msgspec.json.decode(request.body or b"{}", type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Error(Code.INVALID_ARGUMENT, f"{expected}: {error}") from error
    return json_reply(log_settings.update(changes))


LOG_ROUTES = (
    (b"GET", b"/v2/logging", lambda _: json_reply(log_settings.update({}))),
    (b"POST", b"/v2/logging", _update),
)
