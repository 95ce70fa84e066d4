"""Keeps the program's log handlers, and the children that it forks, from harming its servers."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import socket
import threading
import weakref
from collections.abc import Collection, Iterator
from pathlib import Path

from pyruntime.telemetry import log_queue

_LOGGERS = [logging.getLogger(name) for name in ("pyruntime", "pyruntime.model")]
_RECORD_BYTES = 1024  # apart from its message

_inherited: weakref.WeakSet[object] = weakref.WeakSet()


@contextlib.contextmanager
def background_log_handlers() -> Iterator[None]:
    """Runs the program's handlers on a thread of their own, so that none holds the server up."""
    queue = log_queue.LogQueue(_handle_records)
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


def _handle_records(records: list[logging.LogRecord], dropped: int) -> None:
    for record in records:
        with contextlib.suppress(Exception):  # the program's handler failed, and others follow
            logging.getLogger(record.name).handle(record)
    if dropped:
        _LOGGERS[0].warning("%s", log_queue.describe_dropped(dropped))


def leak_in_children(holder: object) -> None:
    """A child never destroys it: that would free memory and close watches that the parent uses."""
    _inherited.add(holder)


def close_sockets_on(ports: Collection[int]) -> None:
    """For a child, which would otherwise keep the ports bound and clients' connections open."""
    with open(os.devnull) as nothing:  # noqa: PTH123
        for entry in list(Path("/proc/self/fd").iterdir()):
            with contextlib.suppress(OSError):
                if entry.is_socket() and _port_of(int(entry.name)) in ports:
                    os.dup2(nothing.fileno(), int(entry.name), inheritable=False)


def _port_of(fd: int) -> int | None:
    """Of a TCP socket."""
    # Without SOCK_NONBLOCK, a default timeout would change the socket's mode, for the parent too.
    found = socket.socket(type=socket.SOCK_NONBLOCK, fileno=fd)
    try:
        is_tcp = found.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP
        is_ip = found.family in (socket.AF_INET, socket.AF_INET6)
        return found.getsockname()[1] if is_ip and is_tcp else None
    finally:
        found.detach()


def _leak_all() -> None:
    for holder in _inherited:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


os.register_at_fork(after_in_child=_leak_all)
