"""Converts between TraceOptions and the protocol's trace settings, all of which are text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pyruntime._core import Code, Error
from pyruntime.options import TraceOptions, values

Settings = dict[str, str | list[str]]

_LEVELS = ("TIMESTAMPS", "TENSORS")
# From a setting to its field of TraceOptions and its minimum.
_NUMBERS = {
    "trace_rate": ("rate", 0),
    "trace_count": ("count", -1),
    "log_frequency": ("log_frequency", 0),
}


def describe(options: TraceOptions) -> Settings:
    settings: Settings = {
        "trace_level": [*options.levels] or ["OFF"],
        "trace_rate": str(options.rate),
        "trace_count": str(options.count),
    }
    own: dict[str, object] = {"log_frequency": options.log_frequency, "trace_file": options.file}
    if options.mode == "opentelemetry":
        own = {
            "url": options.url,
            "bsp_max_queue_size": options.bsp_max_queue_size,
            "bsp_schedule_delay": options.bsp_schedule_delay_ms,
            "bsp_max_export_batch_size": options.bsp_max_export_batch_size,
        }
    own["trace_mode"] = options.mode
    return settings | {name: str(value) for name, value in own.items() if value is not None}


def read_changes(changes: Mapping[str, object]) -> dict[str, Any]:
    """By field of TraceOptions. None clears a setting."""
    fields: dict[str, Any] = {}
    for name, value in changes.items():
        try:
            if name == "trace_level":
                fields["levels"] = None if value in (None, []) else _levels(value)
            elif name in _NUMBERS:
                field, minimum = _NUMBERS[name]
                fields[field] = None if value is None else _number(value, minimum)
            elif name == "trace_file":
                problem = "trace file location can not be updated through network protocol"
                raise Error(Code.UNSUPPORTED, f"{problem}; use --trace-config triton,file=FILE")
            else:
                raise ValueError(f"only trace_level, {', '.join(_NUMBERS)} can be changed")
        except ValueError as error:
            problem = f"Unable to parse {name[:100]!r}: {str(error)[:300]}"
            raise Error(Code.INVALID_ARGUMENT, problem) from error
    return fields


def problem_with(options: TraceOptions) -> str | None:
    """Why these settings, which turn tracing on, could never give a trace."""
    if not options.levels or options.mode != "triton":
        return None
    if options.rate == 0:
        return "sample rate must be non-zero"
    if not options.file:
        return "trace file name is not given; start the server with --trace-config triton,file=FILE"
    return None


def _levels(value: object) -> tuple[str, ...]:
    if value == ["OFF"]:
        return ()
    if not isinstance(value, list) or not all(level in _LEVELS for level in value):
        raise ValueError(f'expected ["OFF"], or a list of TIMESTAMPS and TENSORS; found {value!r}')
    return tuple(level for level in _LEVELS if level in value)


def _number(value: object, minimum: int) -> int:
    if not isinstance(value, str):
        raise ValueError(f'expected one number in a string, such as "100"; found {value!r}')
    return values.integer(minimum)(value)
