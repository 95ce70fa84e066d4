"""The control protocol between the server and a worker: loading, readiness, logs and metrics.

It uses a socket, apart from the channel that carries inference requests. The worker first sends its
process id. From then on either side sends `Message`s, one line of JSON each. A message with a
`method` and an `id` is a call, which gets one reply with the same `id`. Without an `id` it is a
notification, and gets none.

The server sends `start`, then `complete` (optional), then `load`, and later any `is_ready`. The
methods that a worker may call are in `supervisor/control_socket.py`.

A process that runs its instances on threads is sent only `host`. Each of those threads has a socket
of its own, with the same protocol, except that it sends its thread id and waits for `serve` after
`load`.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import queue
import socket
import threading
from contextvars import ContextVar
from typing import Any, TypedDict

from pyruntime.ipc import shared_counters

READ_BYTES = 16 << 10  # for each read, so that a busy worker never holds the event loop for long
MOST_FDS = 16  # that are sent to start a worker
FORK = b"f"  # asks the fork server for a worker; any other message is a pid for it to reap
STEPS_PARAMETER = "steps"  # of a fused model's configuration: a list of `StepPlan`, in JSON

# A tensor's name, datatype, dims, reshape, and whether it is optional and ragged.
Spec = tuple[str, int, list[int], list[int] | None, bool, bool]

client: ControlClient  # in a worker, set as it starts
of_thread: ContextVar[ThreadControl] = ContextVar("of_thread")  # on a thread that is an instance


class Start(TypedDict):
    backend: str  # "module:Class"
    model_name: str
    version: int
    model_folder: str
    instance_name: str
    default_max_batch_size: int
    device: int | None


class ThreadStart(Start):
    model_key: int  # the threads that have the same one share a loaded model
    scratch_folder: str | None


class StepPlan(TypedDict):
    """What the server tells a worker about one of the steps that are fused in it."""

    label: str
    backend: str  # "module:Class"
    model_name: str
    version: int
    model_folder: str
    instance_names: list[str]
    config: dict[str, Any]
    input_specs: list[Spec]
    output_specs: list[Spec]
    # The earlier step that makes it, its names there and here, and whether this is its last use.
    inputs: list[tuple[int, str, str, bool]]
    outputs: list[str]  # those that it is asked for


class Message(TypedDict, total=False):
    id: int
    method: str
    arguments: dict[str, Any]
    result: Any
    error: str
    traceback: str  # of the error, if that is worth showing


class CallError(Exception):
    """A call failed on the other side, or nobody is there to answer it."""

    def __init__(self, why: str, traceback: str = "") -> None:
        super().__init__(why)
        self.traceback = traceback


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def result_of(reply: Message) -> Any:
    if "error" in reply:
        raise CallError(reply["error"], reply.get("traceback", ""))
    return reply["result"]


class Decoder:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        """The messages that these bytes complete."""
        self._unfinished += data
        if b"\n" not in data:
            return []
        *lines, self._unfinished = self._unfinished.split(b"\n")
        return [json.loads(line) for line in lines]


class ThreadControl:
    """The end of the socket of an instance that runs on a thread. Only that thread uses it."""

    def __init__(self, control_fd: int) -> None:
        self._connection = socket.socket(fileno=control_fd)
        self._lines = self._connection.makefile("rb")

    def introduce(self) -> None:
        self._connection.sendall(b"%d" % threading.get_native_id())

    def receive(self) -> Message:
        """Raises ConnectionError if the server no longer wants the instance."""
        if not (line := self._lines.readline()).endswith(b"\n"):
            raise ConnectionError("the server has hung up")
        message: Message = json.loads(line)
        return message

    def notify(self, method: str, **arguments: Any) -> None:
        self.send(Message(method=method, arguments=arguments))

    def send(self, message: Message) -> None:
        with contextlib.suppress(ConnectionError):
            self._connection.sendall(encode(message))

    def close(self) -> None:
        self._lines.close()
        self._connection.close()


class ControlClient:
    """A worker's end of the socket, for any thread. Its child processes use `child_rpc.py`."""

    def __init__(self, control_fd: int, shared_counters_fd: int) -> None:
        self.cells = shared_counters.cells_of(shared_counters_fd)
        os.close(shared_counters_fd)
        self.is_reachable = True
        self._requests: queue.SimpleQueue[Message] = queue.SimpleQueue()  # the server's
        self._connection = socket.socket(fileno=control_fd)
        self._sending = threading.RLock()  # a finalizer may send in the middle of anything
        self._ids = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Message]] = {}
        self._connection.sendall(b"%d" % os.getpid())
        os.register_at_fork(after_in_child=self._disconnect_child)
        threading.Thread(target=self._read, name="pyruntime-control", daemon=True).start()

    def receive(self) -> Message:
        return self._requests.get()

    def call(self, method: str, **arguments: Any) -> Any:
        if not self.is_reachable:
            raise CallError("a process that the model forked cannot call the server")
        number = next(self._ids)
        reply = self._waiting[number] = queue.SimpleQueue()
        self.send(Message(id=number, method=method, arguments=arguments))
        return result_of(reply.get())

    def notify(self, method: str, **arguments: Any) -> None:
        self.send(Message(method=method, arguments=arguments))

    def send(self, message: Message) -> None:
        if self.is_reachable:
            line = encode(message)
            # The server hangs up only on a worker that it is killing.
            with self._sending, contextlib.suppress(ConnectionError):
                self._connection.sendall(line)

    def _read(self) -> None:
        decoder = Decoder()
        with contextlib.suppress(ConnectionError):
            while data := self._connection.recv(READ_BYTES):
                for message in decoder.feed(data):
                    if "method" in message:
                        self._requests.put(message)
                    else:
                        self._waiting.pop(message["id"]).put(message)

    def _disconnect_child(self) -> None:
        if self.is_reachable:
            self.is_reachable = False
            self._connection.close()
