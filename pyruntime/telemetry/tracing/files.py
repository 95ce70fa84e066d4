"""Writes Triton's trace files: FILE, and the numbered FILE.0, FILE.1 and so on."""

from __future__ import annotations

import itertools
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from pyruntime._core import TraceBatch


@dataclass
class _PendingTraces:
    """Traces that wait for their numbered file, on disk, because there may be any number."""

    file: IO[bytes] = field(default_factory=tempfile.TemporaryFile)
    count: int = 0


class TraceFiles:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._main: IO[bytes] | None = None  # not made until it has a trace
        self._numbers = itertools.count()
        self._pending: dict[int, _PendingTraces] = {}  # by series: one setting's traces

    def write(self, batch: TraceBatch) -> None:
        for series, text in batch.triton_texts():
            if text is None:
                self._flush(series.id, series.log_frequency != 0 or series.is_complete)
            elif series.log_frequency == 0 and not series.is_counted:
                self._extend_main().write(text)
            elif self._add_pending(series.id, text) == series.log_frequency:
                self._flush(series.id, is_numbered=True)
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
