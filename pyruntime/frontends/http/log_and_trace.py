"""The routes of the log-settings and trace-settings extensions."""

from __future__ import annotations

from typing import Any

from pyruntime.frontends.http.json_bodies import decode_small
from pyruntime.frontends.http.messages import Reply, Request, json_reply
from pyruntime.frontends.http.routing import Route
from pyruntime.options.access import Api
from pyruntime.service import Service
from pyruntime.telemetry import logs

_TRACE = rb"/v2(?:/models/([^/?]+))?/trace/setting"


def log_and_trace_routes(service: Service) -> list[Route]:
    def update_log(request: Request) -> Reply:
        expected = 'log settings such as {"log_verbose_level": 1}'
        return json_reply(
            logs.update_settings(decode_small(request.body, dict[str, Any], expected))
        )

    def update_trace(request: Request, model: str) -> Reply:
        expected = 'trace settings such as {"trace_rate": "100"}'
        changes = decode_small(request.body, dict[str, Any], expected)
        return json_reply(service.trace_settings(model, changes))

    return [
        (b"GET", b"/v2/logging", Api.LOGGING, lambda _: json_reply(logs.update_settings({}))),
        (b"POST", b"/v2/logging", Api.LOGGING, update_log),
        (b"GET", _TRACE, Api.TRACE, lambda _, model: json_reply(service.trace_settings(model, {}))),
        (b"POST", _TRACE, Api.TRACE, update_trace),
    ]
