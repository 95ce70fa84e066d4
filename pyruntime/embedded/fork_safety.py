"""Keeps a forked child of the program from harming the servers, which stay with its parent."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import weakref
from collections.abc import Collection
from pathlib import Path

_inherited: weakref.WeakSet[object] = weakref.WeakSet()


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
