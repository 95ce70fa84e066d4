"""Watches an HTTP client for as long as the server waits for it to send, or to read."""

from __future__ import annotations

import asyncio
from typing import Protocol

from pyruntime._core import LEAST_PROGRESS_BYTES, SENDER_STALL_SECONDS, UnreadAnswer
from pyruntime.frontends.http.messages import Reply, Request, Source, error_reply

MAX_SILENCE_S = 60  # in the middle of a request

_IN_THE_WAY = error_reply(
    408, f"the server is overloaded, and the body has stalled for {SENDER_STALL_SECONDS} s"
)
_SILENT = error_reply(
    408, f"no more of the request came for {MAX_SILENCE_S} s; is its Content-Length too large?"
)


class Client(Protocol):
    received_bytes: int
    transport: asyncio.Transport

    def awaited_request(self) -> Request | None:
        """The one that has begun to arrive, unless it is the server that has stopped reading."""

    def undelivered_bytes(self) -> int: ...

    def give_up_request(self, reply: Reply) -> None: ...


class StallWatch:
    """It checks once a second."""

    __slots__ = (
        "_answer",
        "_client",
        "_received",
        "_silent_s",
        "_slow_s",
        "_source",
        "_timer",
        "_undelivered",
    )

    def __init__(self, client: Client) -> None:
        self._client = client
        self._timer: asyncio.TimerHandle | None = None
        self._answer: UnreadAnswer | None = None
        self._source: Source | None = None  # of the rest of that answer
        self._undelivered: int | None = None  # these two as of the last check, if it was awaited
        self._received: int | None = None
        self._silent_s = self._slow_s = 0

    def start(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(1, self._check)

    def hold_answer(self, answer: UnreadAnswer, source: Source | None) -> None:
        self._answer, self._source = answer, source
        self._undelivered = None if self._timer else self._client.undelivered_bytes()
        self.start()

    def release_answer(self) -> None:
        self._answer = self._source = None

    def close(self) -> None:
        self.release_answer()
        if self._timer is not None:
            self._timer.cancel()
        del self._client  # it refers back to us

    def _check(self) -> None:
        self._timer = None
        if self._check_reader() | self._check_sender():
            self.start()

    def _check_reader(self) -> bool:
        if self._answer is None:
            return False
        before, self._undelivered = self._undelivered, self._client.undelivered_bytes()
        has_stalled = before is not None and before - self._undelivered < LEAST_PROGRESS_BYTES
        keeps_model = self._source is not None and self._source.is_in_the_way()
        if (self._answer.is_in_the_way() or keeps_model) and has_stalled:
            self._client.transport.abort()
        return True

    def _check_sender(self) -> bool:
        request = self._client.awaited_request()
        before, self._received = self._received, self._client.received_bytes
        is_in_the_way = request and request.reservation and request.reservation.is_in_the_way()
        if request is None or before is None:
            self._silent_s = self._slow_s = 0
            self._received = None if request is None else self._received
            return request is not None
        self._silent_s = self._silent_s + 1 if self._received == before else 0
        self._slow_s = self._slow_s + 1 if self._received - before < LEAST_PROGRESS_BYTES else 0
        if is_in_the_way and self._slow_s >= SENDER_STALL_SECONDS:
            self._client.give_up_request(_IN_THE_WAY)
        elif self._silent_s >= MAX_SILENCE_S:
            self._client.give_up_request(_SILENT)
        return True
