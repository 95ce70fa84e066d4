"""Runs the program's log handlers on a thread of their own, so that none holds the server up."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Iterator

from pyruntime.telemetry import log_queue

_LOGGERS = [logging.getLogger(name) for name in ("pyruntime", "pyruntime.model")]
_RECORD_BYTES = 1024  # apart from its message


@contextlib.contextmanager
def background_handlers() -> Iterator[None]:
    queue = log_queue.LogQueue(_handle)
    pid = os.getpid()  # a child that the program forks has the filter, but not the thread

    def divert(record: logging.LogRecord) -> bool:
        if threading.current_thread().name == log_queue.THREAD_NAME or os.getpid() != pid:
            return True
        queue.put(record, _RECORD_BYTES + len(record.getMessage()))
        return False

    for logger in _LOGGERS:
        logger.addFilter(divert)
    try:
        yield
    finally:
        for logger in _LOGGERS:
            logger.removeFilter(divert)
        queue.close()


def _handle(records: list[logging.LogRecord], dropped: int) -> None:
    for record in records:
        with contextlib.suppress(Exception):  # the program's handler failed, and others follow
            logging.getLogger(record.name).handle(record)
    if dropped:
        _LOGGERS[0].warning("%s", log_queue.describe_dropped(dropped))
