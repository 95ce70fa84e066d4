"""Sends a worker's log records to the server, which writes them to its own log."""

import contextlib
import logging
import sys

from pyruntime._worker import TritonModelException
from pyruntime.ipc import child_rpc, control, shared_counters


def write(level: int, message: object, depth: int) -> None:
    """Logs a message, attributed to the frame that is `depth` calls above this one's caller."""
    if _may_be_shown(level):
        frame = sys._getframe()
        for _ in range(depth + 1):
            frame = frame.f_back or frame  # a thread may have been started on the logger itself
        _send(level, str(message), frame.f_code.co_filename, frame.f_lineno)


def _may_be_shown(level: int) -> bool:
    return child_rpc.is_child or level >= control.client.cells[shared_counters.LOG_LEVEL]


def _send(level: int, text: str, path: str, line: int) -> None:
    with contextlib.suppress(TritonModelException):  # a child has outlived its worker
        if _notify(level, text, path, line):
            return
    print(logging.getLevelName(level), text, file=sys.stderr)


@child_rpc.in_worker
def _notify(level: int, text: str, path: str, line: int) -> bool:
    server = control.of_thread.get(control.client)
    server.notify("log", level=level, text=text, path=path, line=line)
    return control.client.is_reachable


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if _may_be_shown(record.levelno):
            _send(record.levelno, self.format(record), record.pathname, record.lineno)


def configure() -> None:
    log = logging.getLogger("pyruntime")
    log.addHandler(_Handler())
    log.setLevel(logging.DEBUG)
    log.propagate = False  # the root logger is the model's to configure
