"""gzip and deflate for the bodies of HTTP requests and replies. zlib works without the GIL."""

import zlib
from collections.abc import Callable
from functools import partial

from pyruntime._core import Engine, Error, admit_http_body
from pyruntime.common.compression import (
    CODINGS,
    MAX_DEFLATED_ON_LOOP,
    MAX_INFLATED_ON_LOOP,
    deflated,
    inflated,
)
from pyruntime.common.tasks import ThreadTask
from pyruntime.frontends.http.messages import (
    Pending,
    Reply,
    Request,
    error_reply,
    failure_reply,
    quoted,
    too_large_reply,
)

Handle = Callable[[Request], Reply | Pending]


def compressed(reply: Reply, coding: bytes) -> Reply:
    body = deflated(reply.body, coding, zlib.Z_BEST_SPEED)
    return Reply(reply.status, body, reply.headers + b"Content-Encoding: %b\r\n" % coding)


class Compressing:
    """Compresses a reply, on another thread if it is large."""

    _task: ThreadTask | None = None

    def __init__(self, reply: Reply, coding: bytes) -> None:
        self._reply = reply
        self._coding = coding

    def start(self, respond: Callable[[Reply], None]) -> None:
        work = partial(compressed, self._reply, self._coding)
        if len(self._reply.body) <= MAX_DEFLATED_ON_LOOP:
            respond(work())
        else:
            self._task = ThreadTask(work, respond, lambda error: respond(failure_reply(error)))

    def cancel(self) -> None:
        if self._task is not None:
            self._task.cancel()


def handle_encoded(request: Request, engine: Engine, limit: int, handle: Handle) -> Reply | Pending:
    """Inflates a request that has a Content-Encoding, and passes it to `handle`."""
    coding = request.headers[b"content-encoding"].lower()
    if coding in (b"", b"identity"):
        return handle(request)
    if coding not in CODINGS:
        problem = f"Content-Encoding {quoted(coding)} is not supported; use gzip or deflate"
        return error_reply(415, problem, b"Accept-Encoding: gzip, deflate\r\n")
    if len(request.body) <= MAX_INFLATED_ON_LOOP:
        try:
            body = inflated(request.body, min(limit, MAX_INFLATED_ON_LOOP))
        except Exception as error:
            return failure_reply(error)
        if body is not None:
            request.body = body
            return handle(request)
    return _Inflating(request, engine, limit, handle)


class _Inflating:
    """Inflates a large body on another thread, and then runs its handler."""

    _respond: Callable[[Reply], None]
    _stage: ThreadTask | Pending

    def __init__(self, request: Request, engine: Engine, limit: int, handle: Handle) -> None:
        self._request = request
        self._engine = engine
        self._limit = limit
        self._handle = handle

    def start(self, respond: Callable[[Reply], None]) -> None:
        self._respond = respond
        work = partial(inflated, self._request.body, self._limit)
        self._stage = ThreadTask(work, self._on_body, lambda error: respond(failure_reply(error)))

    def cancel(self) -> None:
        self._stage.cancel()

    def _on_body(self, body: bytearray | None) -> None:
        if body is None:
            self._respond(too_large_reply("the decompressed body", self._limit))
            return
        try:
            admit_http_body(self._engine, self._request.reservation, self._request.url, len(body))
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
