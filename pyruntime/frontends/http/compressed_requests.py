"""A request whose body is compressed, on its way to its handler."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from pyruntime._core import Error
from pyruntime.common.compression import CODINGS, MAX_INFLATED_ON_LOOP, inflated
from pyruntime.frontends.http.messages import (
    Intake,
    Pending,
    Reply,
    Request,
    error_reply,
    failure_reply,
    quoted,
    too_large_reply,
)
from pyruntime.frontends.http.offload import Job
from pyruntime.frontends.http.reservations import reserve_body

Handle = Callable[[Request], Reply | Pending]


def handle_encoded(request: Request, intake: Intake, handle: Handle) -> Reply | Pending:
    coding = request.headers[b"content-encoding"].strip().lower()
    if coding in (b"", b"identity"):
        return handle(request)
    if coding not in CODINGS:
        problem = f"Content-Encoding {quoted(coding)} is not supported; use gzip or deflate"
        return error_reply(415, problem, b"Accept-Encoding: gzip, deflate\r\n")
    if len(request.body) <= MAX_INFLATED_ON_LOOP:
        try:
            body = inflated(request.body, min(intake.max_body_bytes, MAX_INFLATED_ON_LOOP))
        except Exception as error:
            return failure_reply(error)
        if body is not None:
            request.body = body
            return handle(request)
    return _Inflating(request, intake, handle)


class _Inflating:
    _respond: Callable[[Reply], None]
    _stage: Job | Pending

    def __init__(self, request: Request, intake: Intake, handle: Handle) -> None:
        self._request = request
        self._engine = intake.engine
        self._limit = intake.max_body_bytes
        self._handle = handle

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._respond = respond
        work = partial(inflated, self._request.body, self._limit)
        self._stage = Job(work, self._on_body, lambda error: respond(failure_reply(error)))

    def cancel(self) -> None:
        self._stage.cancel()

    def _on_body(self, body: bytearray | None) -> None:
        if body is None:
            self._respond(too_large_reply("the decompressed body", self._limit))
            return
        try:
            reserve_body(self._engine, self._request, len(body))
        except Error as error:
            self._respond(failure_reply(error))
            return
        self._request.body = body
        outcome = self._handle(self._request)
        if isinstance(outcome, Reply):
            self._respond(outcome)
        else:
            self._stage = outcome
            outcome.start(self._respond)
