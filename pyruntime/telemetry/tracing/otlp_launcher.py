"""Starts the process that exports traces to OpenTelemetry (otlp.py), and feeds it."""

from __future__ import annotations

import contextlib
import logging
import subprocess
import sys
import threading

import msgspec

from pyruntime._core import TraceBatch
from pyruntime.options import TraceOptions

log = logging.getLogger("pyruntime")

_FLUSH_TIMEOUT_S = 10


class OtlpExporterProcess:
    def __init__(self, options: TraceOptions) -> None:
        self._options = options
        self._start()

    def write(self, batch: TraceBatch) -> None:
        if self._process.poll() is not None:
            log.error("the OpenTelemetry exporter ended; starting another")
            self.close()
            self._start()
        self._send(batch.spans_text())

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._input.close()
        try:
            self._process.wait(_FLUSH_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            log.warning("the OpenTelemetry collector did not take the last traces in time")
            self._process.kill()
            self._process.wait()
        self._error_reader.join()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "pyruntime.telemetry.tracing.otlp"],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the server, which then ends the input
        )
        assert self._process.stdin is not None
        self._input = self._process.stdin
        self._error_reader = threading.Thread(target=self._log_errors, daemon=True)
        self._error_reader.start()
        self._send(msgspec.json.encode(self._options) + b"\n")

    def _send(self, lines: bytes) -> None:
        self._input.write(lines)
        self._input.flush()

    def _log_errors(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as errors:
            for line in errors:
                log.warning("OpenTelemetry: %s", line.decode(errors="replace").rstrip())
