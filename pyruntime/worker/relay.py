"""Lets a process that a Python model has started, by any method, run a function in its worker.

The channel and the control socket are the worker's alone. So a child connects to the worker, once
for each call, and they exchange pickles. The worker reads none from a process that is another
user's, or that lacks the secret which its children find in their environment.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from pyruntime._worker import TritonModelException

_VARIABLE = "PYRUNTIME_WORKER"  # the socket's abstract name, a colon, and the secret
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_PAUSE_S = 0.1  # when descriptors or threads are short

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_name, _, _secret = os.environ.get(_VARIABLE, "").partition(":")
is_child = bool(_name)


class Link:
    """One call's connection, at either end."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)  # whatever default timeout the model has set
        self._socket = connected
        self._reader = connected.makefile("rb")

    def send(self, value: object) -> None:
        """Raises OSError if the other end has gone."""
        self._socket.sendall(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """Raises an exception that was sent."""
        try:
            value = pickle.load(self._reader)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise TritonModelException("the connection to the model's worker was lost") from None
        if isinstance(value, Exception):
            raise value
        return value

    def close(self) -> None:
        self._reader.close()
        self._socket.close()


def open_link(function: Callable[..., None], *arguments: object) -> Link:
    """In a child. The worker calls `function` on a new thread, with its end and the arguments."""
    connection = socket.socket(socket.AF_UNIX)
    link = Link(connection)
    try:
        connection.connect(f"\0{_name}")
        connection.sendall(_secret.encode())
        link.send((function, arguments))
    except OSError as error:
        link.close()
        raise TritonModelException(f"the model's worker cannot be reached: {error}") from None
    return link


def in_worker(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """For a module's function that must run in the worker, whichever process calls it."""

    @functools.wraps(function)
    def run(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if not is_child:
            return function(*arguments, **keywords)
        with contextlib.closing(open_link(_answer, run, arguments, keywords)) as link:
            result: _Result = link.receive()
            return result

    return run


def _answer(link: Link, function: Callable[..., object], arguments: Any, keywords: Any) -> None:
    link.send(function(*arguments, **keywords))


def forget_inherited_worker() -> None:
    """In a new worker, whose server a model of another server may have started."""
    global is_child
    is_child = False
    os.environ.pop(_VARIABLE, None)


@functools.cache
def listen() -> None:
    """In the worker, before the model runs."""
    global _name, _secret
    _name, _secret = f"pyruntime-{os.urandom(12).hex()}", os.urandom(16).hex()
    listener = socket.socket(socket.AF_UNIX)
    listener.setblocking(True)
    listener.bind(f"\0{_name}")
    listener.listen(socket.SOMAXCONN)
    os.environ[_VARIABLE] = f"{_name}:{_secret}"
    os.register_at_fork(after_in_child=functools.partial(_become_child, listener))
    threading.Thread(target=_accept, args=(listener,), name="pyruntime-relay", daemon=True).start()


def _become_child(listener: socket.socket) -> None:
    global is_child
    is_child = True
    listener.close()


def _accept(listener: socket.socket) -> None:
    while True:
        try:
            connection, _ = listener.accept()
            peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
            if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
                threading.Thread(target=_serve, args=(connection,), daemon=True).start()
            else:
                connection.close()
        except (OSError, RuntimeError):
            time.sleep(_PAUSE_S)


def _serve(connection: socket.socket) -> None:
    from hmac import compare_digest  # slow to import, and most models start no process

    with contextlib.closing(Link(connection)) as link, contextlib.suppress(OSError):
        if compare_digest(connection.recv(len(_secret), socket.MSG_WAITALL), _secret.encode()):
            try:
                function, arguments = link.receive()
                function(link, *arguments)
            except Exception as error:
                link.send(error)
