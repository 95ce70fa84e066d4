"""A worker's end of the control socket (see `control.py`). Any thread may use it.

A model's child processes cannot, and go through `child_rpc.py` instead.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import queue
import socket
import threading
from typing import Any

from pyruntime.worker import control, shared_counters

_current: ControlClient


def current() -> ControlClient:
    return _current


def connect(control_fd: int, shared_counters_fd: int) -> ControlClient:
    global _current
    _current = ControlClient(
        socket.socket(fileno=control_fd), shared_counters.cells_of(shared_counters_fd)
    )
    os.close(shared_counters_fd)
    return _current


class ControlClient:
    def __init__(self, connection: socket.socket, cells: memoryview[float]) -> None:
        self.cells = cells  # the shared counters
        self.is_reachable = True
        self.requests: queue.SimpleQueue[control.Message] = queue.SimpleQueue()  # the server's
        self._connection = connection
        self._sending = threading.RLock()  # a finalizer may send in the middle of anything
        self._ids = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[control.Message]] = {}
        connection.sendall(b"%d" % os.getpid())
        os.register_at_fork(after_in_child=self._disconnect_child)
        threading.Thread(target=self._read, name="pyruntime-control", daemon=True).start()

    def call(self, method: str, **arguments: Any) -> Any:
        if not self.is_reachable:
            raise control.CallError("a process that the model forked cannot call the server")
        number = next(self._ids)
        reply = self._waiting[number] = queue.SimpleQueue()
        self.send(control.Message(id=number, method=method, arguments=arguments))
        return control.result_of(reply.get())

    def notify(self, method: str, **arguments: Any) -> None:
        self.send(control.Message(method=method, arguments=arguments))

    def send(self, message: control.Message) -> None:
        if self.is_reachable:
            line = control.encode(message)
            # The server hangs up only on a worker that it is killing.
            with self._sending, contextlib.suppress(ConnectionError):
                self._connection.sendall(line)

    def _read(self) -> None:
        decoder = control.Decoder()
        with contextlib.suppress(ConnectionError):
            while data := self._connection.recv(control.READ_BYTES):
                for message in decoder.feed(data):
                    if "method" in message:
                        self.requests.put(message)
                    else:
                        self._waiting.pop(message["id"]).put(message)

    def _disconnect_child(self) -> None:
        if self.is_reachable:
            self.is_reachable = False
            self._connection.close()
