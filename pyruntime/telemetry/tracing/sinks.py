"""Where finished traces go: to Triton's trace files, or to the OpenTelemetry exporter."""

import contextlib
import itertools
import logging
import shutil
import subprocess
import sys
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import msgspec

from pyruntime.options.fields import TraceOptions

log = logging.getLogger("pyruntime")

_FLUSH_TIMEOUT_S = 10

_Batch = list[tuple[bytes, int, int, bool, bool]]  # from `Tracer.take`


@dataclass
class _PendingTraces:
    """Traces that wait for their numbered file, on disk, because there may be any number."""

    file: IO[bytes] = field(default_factory=tempfile.TemporaryFile)
    count: int = 0


class TraceFiles:
    """Writes FILE, and the numbered FILE.0, FILE.1 and so on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._main: IO[bytes] | None = None  # not made until it has a trace
        self._numbers = itertools.count()
        self._pending: dict[int, _PendingTraces] = {}  # by series: one setting's traces

    def write(self, batch: _Batch) -> None:
        for text, series, log_frequency, is_counted, is_complete in batch:
            if not text:
                self._flush(series, log_frequency != 0 or is_complete)
            elif log_frequency == 0 and not is_counted:
                self._extend_main().write(text)
            elif self._add_pending(series, text) == log_frequency:
                self._flush(series, is_numbered=True)
        if self._main is not None:
            self._main.flush()

    def close(self) -> None:
        for series in list(self._pending):
            self._flush(series, is_numbered=True)
        if self._main is not None:
            with self._main:
                self._main.write(b"]")

    def _extend_main(self) -> IO[bytes]:
        """The main file, ready for more elements of its array."""
        if self._main is None:
            self._main = self._path.open("wb")
            self._main.write(b"[")
        else:
            self._main.write(b",")
        return self._main

    def _add_pending(self, series: int, text: bytes) -> int:
        """Returns how many traces the series now has."""
        if series in self._pending:
            self._pending[series].file.write(b",")
        else:
            self._pending[series] = _PendingTraces()
        pending = self._pending[series]
        pending.file.write(text)
        pending.count += 1
        return pending.count

    def _flush(self, series: int, is_numbered: bool) -> None:
        if series not in self._pending:
            return
        with self._pending.pop(series).file as traces:
            traces.seek(0)
            if not is_numbered:
                shutil.copyfileobj(traces, self._extend_main())
                return
            # Whoever watches for the file never sees a part of it.
            partial = self._path.with_name(f".{self._path.name}.partial")
            with partial.open("wb") as file:
                file.write(b"[")
                shutil.copyfileobj(traces, file)
                file.write(b"]")
            partial.replace(f"{self._path}.{next(self._numbers)}")


class OtlpExporterProcess:
    """Starts otlp.py and feeds it."""

    def __init__(self, options: TraceOptions) -> None:
        self._options = options
        self._start()

    def write(self, batch: _Batch) -> None:
        if self._process.poll() is not None:
            log.error("the OpenTelemetry exporter ended; starting another")
            self.close()
            self._start()
        self._send(b"".join(line for line, *_ in batch))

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
        self._input, errors = self._process.stdin, self._process.stderr
        self._error_reader = threading.Thread(target=_log_errors, args=[errors], daemon=True)
        self._error_reader.start()
        self._send(msgspec.json.encode(self._options) + b"\n")

    def _send(self, lines: bytes) -> None:
        self._input.write(lines)
        self._input.flush()


def _log_errors(errors: IO[bytes]) -> None:
    with errors:
        for line in errors:
            log.warning("OpenTelemetry: %s", line.decode(errors="replace").rstrip())
