"""Applies the trace settings to the core, and runs the thread that writes finished traces."""

from __future__ import annotations

import asyncio
import importlib.util
import logging
import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from pyruntime._core import Code, Engine, Error, TraceBatch
from pyruntime.common.affinity import unpin
from pyruntime.common.extras import from_extra
from pyruntime.options import TraceOptions
from pyruntime.telemetry.tracing.settings import Settings, describe, problem_with, read_changes

log = logging.getLogger("pyruntime")


class TracingError(Exception):
    """The traces that the flags ask for would have nowhere to go."""


class _Sink(Protocol):
    def write(self, batch: TraceBatch) -> None: ...

    def close(self) -> None: ...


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
            _require_writable(Path(options.file))
        if problem := problem_with(options):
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
        return describe(self._current(model))

    def update(self, model: str, changes: Mapping[str, object]) -> None:
        """Changes all that is asked, or raises Error and changes nothing."""
        if not (fields := read_changes(changes)):
            return
        own = self._overrides.get(model, {}) | fields
        overrides = self._overrides | {model: {k: v for k, v in own.items() if v is not None}}

        # A count goes on from where it is, unless it is set again.
        shared = self._current("")
        if not model:
            shared = replace(self._from_flags, **overrides[""])
            if "count" not in fields:
                shared = replace(shared, count=self._current("").count)
        updated = {} if model else {"": shared}
        for name in [model] if model else filter(None, overrides):
            updated[name] = replace(shared, **overrides[name])
            if "count" in overrides[name] and not (name == model and "count" in fields):
                updated[name] = replace(updated[name], count=self._current(name).count)

        if problem := problem_with(updated[model]):
            raise Error(
                Code.INVALID_ARGUMENT, f"Attempting to set invalid trace setting: {problem}"
            )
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
        levels = () if problem_with(options) else options.levels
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
        sink = _open_sink(self._from_flags)
        last_problem = ""
        while True:
            batch = self._tracer.take()
            try:
                sink.close() if batch is None else sink.write(batch)
            except OSError as error:
                if str(error) != last_problem:
                    log.error("traces were lost: %s", last_problem := str(error))
            if batch is None:
                return


def _open_sink(options: TraceOptions) -> _Sink:
    if options.mode == "opentelemetry":
        from pyruntime.telemetry.tracing.otlp_launcher import OtlpExporterProcess

        return OtlpExporterProcess(options)
    from pyruntime.telemetry.tracing.files import TraceFiles

    return TraceFiles(Path(options.file))


def _require_opentelemetry() -> None:
    try:
        found = importlib.util.find_spec("opentelemetry.exporter.otlp.proto.http")
    except ModuleNotFoundError:
        found = None
    if found is None:
        raise TracingError(
            "--trace-config mode=opentelemetry needs OpenTelemetry's OTLP exporter, "
            + from_extra("opentelemetry")
        )


def _require_writable(file: Path) -> None:
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise TracingError(
            f"cannot write traces to {str(file)!r}; "
            "--trace-config triton,file= takes a file in a folder that exists and is writable"
        )
