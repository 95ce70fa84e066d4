"""Reads and changes the log's settings while serving, for the protocol's logging extension."""

from __future__ import annotations

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from pyruntime._core import Code, Error
from pyruntime.telemetry import logs

_PREFIX = "log_"
_FORMATS = ("default", "ISO8601")
_MAX_VERBOSE_LEVEL = 2**32 - 1  # what gRPC's message can hold


def update(changes: Mapping[str, object]) -> dict[str, Any]:
    """Makes every change or none, and returns all the settings. A value of None changes nothing."""
    fields: dict[str, Any] = {}
    for name, value in changes.items():
        if value is not None:
            _check(name, value)
            fields[name.removeprefix(_PREFIX)] = value
    if fields:
        if not logs.is_configured():
            raise Error(Code.UNSUPPORTED, "an embedded server's log is its program's to configure")
        logs.change(dataclasses.replace(logs.settings(), **fields))
    return _current()


def _current() -> dict[str, Any]:
    return {_PREFIX + name: value for name, value in dataclasses.asdict(logs.settings()).items()}


def _check(name: str, value: object) -> None:
    if name == "log_file":
        if value != logs.settings().file:
            problem = "log file location can not be updated through network protocol"
            raise Error(Code.UNSUPPORTED, f"{problem}; start the server with --log-file")
        return
    if name == "log_format":
        is_valid, expected = value in _FORMATS, " or ".join(map(repr, _FORMATS))
    elif name == "log_verbose_level":
        is_valid = type(value) is int and 0 <= value <= _MAX_VERBOSE_LEVEL
        expected = f"a whole number from 0 to {_MAX_VERBOSE_LEVEL}"
    elif name in _current():
        is_valid, expected = isinstance(value, bool), "true or false"
    else:
        problem = f"there is no log setting {reprlib.repr(name)}"
        raise Error(Code.INVALID_ARGUMENT, f"{problem}; expected one of {', '.join(_current())}")
    if not is_valid:
        raise Error(Code.INVALID_ARGUMENT, f"{name} is {reprlib.repr(value)}; expected {expected}")
