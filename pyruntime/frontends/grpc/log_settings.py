"""The LogSettings method."""

from __future__ import annotations

from pyruntime.config.schema import Message
from pyruntime.service import Json
from pyruntime.telemetry import log_settings

_CHOICES = {bool: "bool_param", int: "uint32_param", str: "string_param"}


def update_log_settings(request: Message) -> Json:
    changes = {
        name: getattr(value, choice)
        for name, value in request.settings.items()
        if (choice := value.WhichOneof("parameter_choice"))
    }
    settings = log_settings.update(changes)
    return {"settings": {name: {_CHOICES[type(one)]: one} for name, one in settings.items()}}
