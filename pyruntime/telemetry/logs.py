"""The server's log: where it goes, Triton's two layouts, and the settings that clients change."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import reprlib
import select
import stat
import sys
import time
from collections.abc import Mapping
from typing import Any

from pyruntime._core import Code, Error
from pyruntime.options.fields import LogOptions
from pyruntime.supervisor.runtime import share_log_level
from pyruntime.telemetry.log_queue import LogQueue, describe_dropped

_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), 0x2028, 0x2029]
_ESCAPES = {code: repr(chr(code))[1:-1] for code in _CONTROLS}
_ESCAPES |= {ord("\n"): "\n  ", ord("\t"): "\t"}

# A record for a regular file is waited for, so that it is there even if the server is killed. The
# wait lasts this long at most, and is skipped while the file is behind with earlier records.
_FILE_WAIT_S = 0.1

_PREFIX = "log_"
_FORMATS = ("default", "ISO8601")
_MAX_VERBOSE_LEVEL = 2**32 - 1  # what gRPC's message can hold

_settings = LogOptions()


class _Formatter(logging.Formatter):
    """Escapes control characters, so users' text cannot forge a record or drive a terminal."""

    def format(self, record: logging.LogRecord) -> str:
        level = record.levelno
        letter = "E" if level >= logging.ERROR else "W" if level >= logging.WARNING else "I"
        utc = time.gmtime(record.created)
        if _settings.format == "ISO8601":
            start = time.strftime(f"%Y-%m-%dT%H:%M:%SZ {letter}", utc)
        else:
            microseconds = int(record.created % 1 * 1e6)
            start = time.strftime(f"{letter}%m%d %H:%M:%S.{microseconds:06}", utc)
        source = f"{record.process} {record.filename}:{record.lineno}"
        return f"{start} {source}] {super().format(record)}".translate(_ESCAPES)


class _Handler(logging.Handler):
    """Writes to a descriptor from a thread of its own."""

    def __init__(self, fd: int) -> None:
        super().__init__()
        self._fd = fd
        self._wait_s = _FILE_WAIT_S if stat.S_ISREG(os.fstat(fd).st_mode) else 0
        self._queue = LogQueue(self._write)
        self.setFormatter(_Formatter())
        self.addFilter(_is_wanted)

    def emit(self, record: logging.LogRecord) -> None:
        line = self._line(record)
        self._queue.put(line, len(line), self._wait_s)

    def close(self) -> None:
        self._queue.close()
        super().close()

    def _line(self, record: logging.LogRecord) -> bytes:
        try:
            text = self.format(record)
        except Exception as error:  # a call that logs must not raise
            text = f"cannot format a record of {record.filename}:{record.lineno}: {error!r}"
        return f"{text}\n".encode(errors="backslashreplace")

    def _write(self, lines: list[bytes], dropped: int) -> None:
        if dropped:
            text = describe_dropped(dropped)
            record = logging.LogRecord("pyruntime", logging.WARNING, __file__, 0, text, (), None)
            lines.append(self._line(record))
        rest = memoryview(b"".join(lines))
        with contextlib.suppress(OSError):  # the reader has gone, or the disk is full
            while rest:
                try:
                    rest = rest[os.write(self._fd, rest) :]
                except BlockingIOError:  # whoever shares the stream has made it non-blocking
                    select.select([], [self._fd], [])


def configure(options: LogOptions) -> None:
    """Handles the server's records, and other libraries' warnings. Raises OSError for the file.

    A critical record says why the server exits, and reaches standard error whatever the settings.
    """
    _apply(options)
    console = _Handler(2)
    logging.getLogger().addHandler(console)
    # Python would write these two kinds to standard error itself.
    logging.captureWarnings(True)
    sys.unraisablehook = _log_unraisable
    if options.file:
        console.setLevel(logging.CRITICAL)
        file = os.open(options.file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        logging.getLogger().addHandler(_Handler(file))


def _apply(options: LogOptions) -> None:
    """Every setting but the file takes effect at once."""
    global _settings
    _settings = options
    level = logging.DEBUG if options.verbose_level else logging.INFO
    logging.getLogger("pyruntime").setLevel(level)
    share_log_level()


def _log_unraisable(event: sys.UnraisableHookArgs) -> None:
    context = event.err_msg or "Exception ignored in"
    logging.getLogger("pyruntime").error("%s: %r", context, event.object, exc_info=event.exc_value)


def _is_wanted(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.CRITICAL:
        return True
    if record.levelno >= logging.ERROR:
        return _settings.error
    if record.levelno >= logging.WARNING:
        return _settings.warning
    if record.levelno >= logging.INFO:
        return _settings.info
    return _settings.verbose_level > 0


def update_settings(changes: Mapping[str, object]) -> dict[str, Any]:
    """Makes every change or none, and returns all the settings. A value of None changes nothing."""
    fields: dict[str, Any] = {}
    for name, value in changes.items():
        if value is not None:
            _check_setting(name, value)
            fields[name.removeprefix(_PREFIX)] = value
    if fields:
        if not any(isinstance(one, _Handler) for one in logging.getLogger().handlers):
            raise Error(Code.UNSUPPORTED, "an embedded server's log is its program's to configure")
        _apply(dataclasses.replace(_settings, **fields))
    return _current()


def _current() -> dict[str, Any]:
    return {_PREFIX + name: value for name, value in dataclasses.asdict(_settings).items()}


def _check_setting(name: str, value: object) -> None:
    if name == "log_file":
        if value != _settings.file:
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
