"""The control protocol between the server and a worker: loading, readiness, logs and metrics.

It uses a socket, apart from the channel that carries inference requests. The worker first sends its
process id. From then on either side sends `Message`s, one line of JSON each. A message with a
`method` and an `id` is a call, which gets one reply with the same `id`. Without an `id` it is a
notification, and gets none.

The server sends `start`, then `complete` (optional), then `load`, and later any `is_ready`. The
methods that a worker may call are in `supervisor/control_socket.py`.
"""

from __future__ import annotations

import json
from typing import Any, TypedDict

READ_BYTES = 16 << 10  # for each read, so that a busy worker never holds the event loop for long


class Start(TypedDict):
    backend: str  # "module:Class"
    model_name: str
    version: int
    model_folder: str
    instance_name: str
    default_max_batch_size: int
    device: int | None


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
