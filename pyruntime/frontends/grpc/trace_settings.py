"""The TraceSetting method, in which every setting is a list of strings."""

from __future__ import annotations

from pyruntime.config.schema import Message
from pyruntime.service import Json, Service


def update_trace_settings(service: Service, request: Message) -> Json:
    changes = {name: _change(name, [*one.value]) for name, one in request.settings.items()}
    return {
        "settings": {
            name: {"value": [value] if isinstance(value, str) else value}
            for name, value in service.trace_settings(request.model_name, changes).items()
        }
    }


def _change(name: str, values: list[str]) -> str | list[str] | None:
    return values[0] if len(values) == 1 and name != "trace_level" else values or None
