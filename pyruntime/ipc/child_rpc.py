"""Lets a process that a Python model has started use `pb_utils`: log, count, and call models.

Only the worker itself is connected to the server. So for each call, the child connects to a Unix
socket of the worker, and sends it a pickled function to run. The worker unpickles nothing from a
process that is another user's, or that lacks the secret which its children inherit in their
environment.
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
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar

from pyruntime import _worker
from pyruntime._worker import InferenceRequest, InferenceResponse, TritonModelException

_VARIABLE = "PYRUNTIME_WORKER"  # the socket's abstract name, a colon, and the secret
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_PAUSE_S = 0.1  # before accepting again, when out of descriptors or threads
_CANCEL, _ABANDON = "cancel", "abandon"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_socket_name, _, _secret = os.environ.get(_VARIABLE, "").partition(":")
is_child = bool(_socket_name)


class _Connection:
    """One call's connection, at either end."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)  # whatever default timeout the model has set
        self._socket = connected
        self._reader = connected.makefile("rb")

    def send(self, value: object) -> None:
        """Raises OSError if the other end has gone."""
        self._socket.sendall(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        """If the value that was sent is an exception, this raises it."""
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


def _connect(function: Callable[..., None], *arguments: object) -> _Connection:
    """Has the worker call `function(its end of the connection, *arguments)` on a new thread."""
    raw = socket.socket(socket.AF_UNIX)
    connection = _Connection(raw)
    try:
        raw.connect(f"\0{_socket_name}")
        raw.sendall(_secret.encode())
        connection.send((function, arguments))
    except OSError as error:
        connection.close()
        raise TritonModelException(f"the model's worker cannot be reached: {error}") from None
    return connection


def in_worker(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorates a module-level function so that it runs in the worker, even if a child calls it."""

    @functools.wraps(function)
    def run(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if not is_child:
            return function(*arguments, **keywords)
        with contextlib.closing(_connect(_run_function, run, arguments, keywords)) as connection:
            result: _Result = connection.receive()
            return result

    return run


def _run_function(
    connection: _Connection, function: Callable[..., object], arguments: Any, keywords: Any
) -> None:
    connection.send(function(*arguments, **keywords))


def forget_inherited_worker() -> None:
    """A worker is not a child, even if its server was started by a model of another server."""
    global is_child
    is_child = False
    os.environ.pop(_VARIABLE, None)


@functools.cache
def listen() -> None:
    """Starts accepting calls from children. The worker calls this before it imports the model."""
    global _socket_name, _secret
    _socket_name, _secret = f"pyruntime-{os.urandom(12).hex()}", os.urandom(16).hex()
    listener = socket.socket(socket.AF_UNIX)
    listener.setblocking(True)
    listener.bind(f"\0{_socket_name}")
    listener.listen(socket.SOMAXCONN)
    os.environ[_VARIABLE] = f"{_socket_name}:{_secret}"
    os.register_at_fork(after_in_child=functools.partial(_become_child, listener))
    threading.Thread(target=_accept, args=(listener,), name="pyruntime-rpc", daemon=True).start()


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


def _serve(raw: socket.socket) -> None:
    from hmac import compare_digest  # slow to import, and most models start no process

    with contextlib.closing(_Connection(raw)) as connection, contextlib.suppress(OSError):
        if compare_digest(raw.recv(len(_secret), socket.MSG_WAITALL), _secret.encode()):
            try:
                function, arguments = connection.receive()
                function(connection, *arguments)
            except Exception as error:
                connection.send(error)


class Responses:
    """A child's call to another model, with the methods of `_worker.ResponseIterator`.

    The worker sends None once the call has begun, then each response, and then None again. The
    child may send `_CANCEL`, or `_ABANDON` to let the call go on unread. Its death also cancels.
    """

    _connection: _Connection | None = None  # until the last response

    def __init__(self, request: InferenceRequest, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._connection = _connect(_call_for_child, request, is_stream)
        self._connection.receive()

    def __iter__(self) -> Responses:
        return self

    def __next__(self) -> InferenceResponse:
        connection = self._connection
        response: InferenceResponse | None = connection.receive() if connection else None
        if response is None:
            self._close()
            raise StopIteration
        return response

    def cancel(self) -> None:
        self._tell_worker(_CANCEL)

    def result(self) -> InferenceResponse | Responses:
        """What `InferenceRequest.exec` returns."""
        if self._is_stream:
            return self
        try:
            return next(self)
        finally:
            self._close()

    def _tell_worker(self, command: str) -> None:
        if connection := self._connection:
            with contextlib.suppress(OSError):
                connection.send(command)

    def _close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def __del__(self) -> None:
        self._tell_worker(_ABANDON)
        self._close()


def call_model_async(request: InferenceRequest, is_stream: bool) -> Awaitable[object]:
    import asyncio  # slow to import, and most models never need it

    loop = asyncio.get_running_loop()
    responses = Responses(request, is_stream)
    future = loop.run_in_executor(None, responses.result)
    future.add_done_callback(lambda done: responses.cancel() if done.cancelled() else None)
    return future


def _call_for_child(connection: _Connection, request: InferenceRequest, is_stream: bool) -> None:
    responses = _worker.begin_call(request, is_stream)
    sending = threading.Thread(target=_send_all, args=(connection, responses), daemon=True)
    sending.start()
    try:
        command = connection.receive()
    except TritonModelException:
        command = _CANCEL
    if command == _CANCEL:
        responses.cancel()
    sending.join()


def _send_all(connection: _Connection, responses: _worker.ResponseIterator) -> None:
    with contextlib.suppress(OSError):
        connection.send(None)
        try:
            for response in responses:
                connection.send(response)
            connection.send(None)
        except Exception as error:
            connection.send(error)
