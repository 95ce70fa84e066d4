"""Applies the trace settings to the core, and runs the thread that writes finished traces.

The protocol gives every setting as text; the server keeps them as TraceOptions.
"""

import asyncio
import contextlib
import importlib.util
import logging
import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyruntime._core import Code, Engine, Error
from pyruntime.common.affinity import unpin
from pyruntime.common.extras import from_extra
from pyruntime.options import values
from pyruntime.options.fields import TraceOptions

log = logging.getLogger("pyruntime")

Settings = dict[str, str | list[str]]

_LEVELS = ("TIMESTAMPS", "TENSORS")
# From a setting to its field of TraceOptions and its minimum.
_NUMBERS = {
    "trace_rate": ("rate", 0),
    "trace_count": ("count", -1),
    "log_frequency": ("log_frequency", 0),
}


class TracingError(Exception):
    """The traces that the flags ask for would have nowhere to go."""


class Tracing:
    """An empty `model` means the global settings, which a model follows where it has none."""

    def __init__(self, engine: Engine, options: TraceOptions, exit_timeout_s: int) -> None:
        self._tracer = engine.tracer
        self._close_timeout_s = max(exit_timeout_s, 1)
        self._from_flags = options
        self._overrides: dict[str, dict[str, Any]] = {"": {}}  # fields of TraceOptions, by model
        self._writer: threading.Thread | None = None

    def check(self) -> None:
        """Raises TracingError. It is quick, so it can come before the models load."""
        options = self._from_flags
        if options.mode == "opentelemetry":
            _require_opentelemetry()
            if "TENSORS" in options.levels:
                log.warning("trace level TENSORS records no tensors in opentelemetry mode")
        elif options.file:
            file = Path(options.file)
            if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
                raise TracingError(
                    f"cannot write traces to {str(file)!r}; --trace-config triton,file= takes "
                    "a file in a folder that exists and is writable"
                )
        if problem := _problem_with(options):
            log.warning("no request will be traced: %s", problem)

    def start(self) -> None:
        self._apply("", self._from_flags)

    async def close(self) -> None:
        """Returns once every finished trace is written, or the exit timeout has passed."""
        self._tracer.close()
        if self._writer is not None:
            await asyncio.to_thread(self._writer.join, self._close_timeout_s)
            if self._writer.is_alive():
                log.error("the last traces were not written within --exit-timeout-secs")

    def settings(self, model: str) -> Settings:
        options = self._current(model)
        settings: dict[str, object] = {"trace_rate": options.rate, "trace_count": options.count}
        if options.mode == "opentelemetry":
            settings |= {
                "url": options.url,
                "bsp_max_queue_size": options.bsp_max_queue_size,
                "bsp_schedule_delay": options.bsp_schedule_delay_ms,
                "bsp_max_export_batch_size": options.bsp_max_export_batch_size,
            }
        else:
            settings |= {"log_frequency": options.log_frequency, "trace_file": options.file}
        texts = {name: str(value) for name, value in settings.items() if value is not None}
        return {"trace_level": [*options.levels] or ["OFF"], **texts, "trace_mode": options.mode}

    def update(self, model: str, changes: Mapping[str, object]) -> None:
        """Changes all that is asked, or raises Error and changes nothing."""
        if not (fields := _read_changes(changes)):
            return
        own = self._overrides.get(model, {}) | fields
        overrides = self._overrides | {model: {k: v for k, v in own.items() if v is not None}}

        # A count goes on from where it is, unless it is set again.
        shared = replace(self._from_flags, **overrides[""])
        if model or "count" not in fields:
            shared = replace(shared, count=self._tracer.remaining(""))
        updated = {} if model else {"": shared}
        for name in [model] if model else filter(None, overrides):
            updated[name] = replace(shared, **overrides[name])
            if "count" in overrides[name] and not (name == model and "count" in fields):
                updated[name] = replace(updated[name], count=self._tracer.remaining(name))

        if problem := _problem_with(updated[model]):
            message = f"Attempting to set invalid trace setting: {problem}"
            raise Error(Code.INVALID_ARGUMENT, message)
        self._overrides = overrides
        for name, options in updated.items():
            if name and not overrides[name]:
                del overrides[name]
                self._tracer.forget(name)
            else:
                self._apply(name, options)

    def _current(self, model: str) -> TraceOptions:
        fields = self._overrides[""] | self._overrides.get(model, {})
        return replace(replace(self._from_flags, **fields), count=self._tracer.remaining(model))

    def _apply(self, model: str, options: TraceOptions) -> None:
        levels = () if _problem_with(options) else options.levels
        is_exported = options.mode == "opentelemetry"
        if levels and self._writer is None:
            self._writer = threading.Thread(target=self._write, name="traces", daemon=True)
            self._writer.start()
        self._tracer.configure(
            model,
            timestamps=bool(levels) if is_exported else "TIMESTAMPS" in levels,
            tensors=not is_exported and "TENSORS" in levels,
            spans=is_exported,
            rate=options.rate,
            count=options.count,
            log_frequency=options.log_frequency,
        )

    def _write(self) -> None:
        unpin()
        from pyruntime.telemetry.tracing.sinks import OtlpExporterProcess, TraceFiles

        options = self._from_flags
        is_exported = options.mode == "opentelemetry"
        sink = OtlpExporterProcess(options) if is_exported else TraceFiles(Path(options.file))
        last_problem = ""
        while True:
            batch = self._tracer.take(is_exported)
            try:
                sink.write(batch) if batch else sink.close()
            except OSError as error:
                if str(error) != last_problem:
                    log.error("traces were lost: %s", last_problem := str(error))
            if not batch:
                return


def _require_opentelemetry() -> None:
    with contextlib.suppress(ModuleNotFoundError):
        if importlib.util.find_spec("opentelemetry.exporter.otlp.proto.http"):
            return
    raise TracingError(
        "--trace-config mode=opentelemetry needs OpenTelemetry's OTLP exporter, "
        + from_extra("opentelemetry")
    )


def _read_changes(changes: Mapping[str, object]) -> dict[str, Any]:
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


def _problem_with(options: TraceOptions) -> str | None:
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
