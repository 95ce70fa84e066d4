"""Triton's control extensions over gRPC: model repository, shared memory, trace and log settings.

Each function only translates between messages and the implementation that HTTP uses too.
"""

from __future__ import annotations

from collections.abc import Awaitable, Mapping
from typing import Any

from pyruntime.config.schema import Message
from pyruntime.service import Json, Service
from pyruntime.telemetry import logs

_LOG_CHOICES = {bool: "bool_param", int: "uint32_param", str: "string_param"}


async def as_field(name: str, value: Awaitable[object]) -> Json:
    return {name: await value}


def parameters(choices: Mapping[str, Message]) -> dict[str, Any]:
    return {
        key: getattr(value, choice) if (choice := value.WhichOneof("parameter_choice")) else None
        for key, value in choices.items()
    }


def regions_by_name(regions: list[Json]) -> Json:
    return {"regions": {region["name"]: region for region in regions}}


def update_log_settings(request: Message) -> Json:
    changes = {name: one for name, one in parameters(request.settings).items() if one is not None}
    settings = logs.update_settings(changes)
    return {"settings": {name: {_LOG_CHOICES[type(one)]: one} for name, one in settings.items()}}


def update_trace_settings(service: Service, request: Message) -> Json:
    """In these messages, every setting is a list of strings."""
    changes = {name: _trace_value(name, [*one.value]) for name, one in request.settings.items()}
    return {
        "settings": {
            name: {"value": [value] if isinstance(value, str) else value}
            for name, value in service.trace_settings(request.model_name, changes).items()
        }
    }


def _trace_value(name: str, values: list[str]) -> str | list[str] | None:
    return values[0] if len(values) == 1 and name != "trace_level" else values or None
