"""Reads a model's `parameters`, including MLServer's model-settings.json, which is one of them.

Every value is a string. The server has checked the names (`config/rules/backends.py`).
"""

from __future__ import annotations

import json
from typing import Any

from pyruntime.backends.base import Config, LoadError
from pyruntime.common.cgroups import usable_cores

MLSERVER_SETTINGS = "model_settings"  # the parameter that holds model-settings.json

_BOOLEANS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


class Parameters(dict[str, str]):
    @classmethod
    def of(cls, config: Config) -> Parameters:
        return cls({key: value["string_value"] for key, value in config["parameters"].items()})

    def boolean(self, key: str, default: bool) -> bool:
        value = _BOOLEANS.get(self[key].lower()) if key in self else default
        if value is None:
            raise _invalid(key, self[key], "0 or 1, or false or true")
        return value

    def thread_count(self, key: str, default: int = 0) -> int:
        try:
            count = int(self.get(key, 0))
        except ValueError:
            raise _invalid(key, self[key], "a whole number, or 0 for the default") from None
        return count if count > 0 else default


def _invalid(key: str, given: object, expected: str) -> LoadError:
    return LoadError(f"parameter {key!r} is {given!r}; it must be {expected}")


def default_threads(config: Config) -> int:
    """The threads for one instance, such that all instances have up to two for each core.

    Triton gives some models two instances, and a lone request should still get every core.
    """
    return max(1, 2 * usable_cores() // max(2, instance_count(config)))


def instance_count(config: Config) -> int:
    groups = config.get("instance_group", ())
    return max(1, sum(group["count"] * max(1, len(group.get("gpus", ()))) for group in groups))


def mlserver_settings(config: Config) -> dict[str, Any]:
    """The model-settings.json, with `parameters` and `parameters.extra` always present.

    Paths in it are relative to the version's folder.
    """
    settings = json_object(MLSERVER_SETTINGS, Parameters.of(config).get(MLSERVER_SETTINGS, "{}"))
    parameters = settings["parameters"] = settings.get("parameters") or {}
    parameters["extra"] = parameters.get("extra") or {}
    return settings


def input_content_types(config: Config) -> dict[str, str]:
    """The content type that model-settings.json gives each input, by the input's name."""
    try:
        return {
            one["name"]: (one.get("parameters") or {}).get("content_type") or ""
            for one in mlserver_settings(config).get("inputs") or ()
        }
    except (TypeError, KeyError, AttributeError):
        raise LoadError(
            "the settings' inputs must be a list of objects with a name, and perhaps parameters"
        ) from None


def json_object(key: str, given: object) -> dict[str, Any]:
    """Reads a JSON object, which is a dict in model-settings.json and text in config.pbtxt."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise _invalid(key, given, "a JSON object")
    return value
