"""Reads a configuration's `parameters`, in which every value is a string.

The server has checked them against `pyruntime.config.backend_parameters`.
"""

from __future__ import annotations

from pyruntime.backends.base import Config, LoadError
from pyruntime.common.cgroups import usable_cores

_SWITCHES = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def given_in(config: Config) -> dict[str, str]:
    return {key: value["string_value"] for key, value in config["parameters"].items()}


def switch(given: dict[str, str], key: str, default: bool) -> bool:
    if key not in given:
        return default
    try:
        return _SWITCHES[given[key].lower()]
    except KeyError:
        raise LoadError(
            f"parameter {key!r} is {given[key]!r}; it must be 0 or 1, or false or true"
        ) from None


def thread_count(given: dict[str, str], key: str, default: int) -> int:
    try:
        count = int(given.get(key, 0))
    except ValueError:
        raise LoadError(
            f"parameter {key!r} is {given[key]!r}; it must be a whole number, or 0 for the default"
        ) from None
    return count if count > 0 else default


def default_threads(config: Config) -> int:
    """Up to two threads to a core over all instances.

    An ONNX model has two instances by default, and a lone request should still get every core.
    """
    return max(1, 2 * usable_cores() // max(2, instance_count(config)))


def instance_count(config: Config) -> int:
    groups = config.get("instance_group", ())
    return max(1, sum(group["count"] * max(1, len(group.get("gpus", ()))) for group in groups))
