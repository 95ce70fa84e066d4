"""MLServer's model-settings.json, as the server hands it to a backend."""

from __future__ import annotations

import json
from typing import Any

from pyruntime.backends.base import Config, LoadError
from pyruntime.backends.common.parameters import given_in

PARAMETER = "model_settings"


def settings_of(config: Config) -> dict[str, Any]:
    """They always have `parameters`, and those `extra`. Paths are from the version's folder."""
    settings = json_object(PARAMETER, given_in(config).get(PARAMETER, "{}"))
    parameters = settings["parameters"] = settings.get("parameters") or {}
    parameters["extra"] = parameters.get("extra") or {}
    return settings


def input_content_types(config: Config) -> dict[str, str]:
    """By name, those that the settings' `inputs` give."""
    try:
        return {
            one["name"]: (one.get("parameters") or {}).get("content_type") or ""
            for one in settings_of(config).get("inputs") or ()
        }
    except (TypeError, KeyError, AttributeError):
        raise LoadError(
            "the settings' inputs must be a list of objects with a name, and perhaps parameters"
        ) from None


def json_object(key: str, given: object) -> dict[str, Any]:
    """A setting that is an object in model-settings.json, and its JSON text anywhere else."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise LoadError(f"parameter {key!r} is {given!r}; it must be a JSON object")
    return value
