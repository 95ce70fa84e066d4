"""gzip and deflate for the bodies of HTTP requests and replies. zlib works without the GIL."""

import zlib
from collections.abc import Callable
from functools import lru_cache, partial

from pyruntime._core import Error
from pyruntime.common.compression import CODINGS, MAX_INFLATED_ON_LOOP, deflated, inflated
from pyruntime.common.tasks import ThreadTask
from pyruntime.frontends.http.messages import (
    HttpSettings,
    Pending,
    Reply,
    Request,
    admit_body,
    error_reply,
    failure_reply,
    quoted,
    too_large_reply,
)

Handle = Callable[[Request], Reply | Pending]


@lru_cache(maxsize=64)
def preferred_coding(accept_encoding: bytes) -> bytes | None:
    """The first of those with the highest weight, or None for a reply that is left as it is."""
    best, best_weight = None, 0.0
    for offer in accept_encoding.lower().split(b","):
        name, _, quality = offer.partition(b";")
        name = name.strip()
        try:
            weight = float(quality.strip().removeprefix(b"q=") or 1)
        except ValueError:
            continue
        if weight > best_weight and (name in CODINGS or name == b"identity"):
            best, best_weight = name, weight
    return best if best in CODINGS else None


def compressed(reply: Reply, coding: bytes) -> Reply:
    body = deflated(reply.body, coding, zlib.Z_BEST_SPEED)
    return Reply(reply.status, body, reply.headers + b"Content-Encoding: %b\r\n" % coding)


def handle_encoded(request: Request, settings: HttpSettings, handle: Handle) -> Reply | Pending:
    """Inflates a request that has a Content-Encoding, and passes it to `handle`."""
    coding = request.headers[b"content-encoding"].strip().lower()
    if coding in (b"", b"identity"):
        return handle(request)
    if coding not in CODINGS:
        problem = f"Content-Encoding {quoted(coding)} is not supported; use gzip or deflate"
        return error_reply(415, problem, b"Accept-Encoding: gzip, deflate\r\n")
    if len(request.body) <= MAX_INFLATED_ON_LOOP:
        try:
            body = inflated(request.body, min(settings.max_body_bytes, MAX_INFLATED_ON_LOOP))
        except Exception as error:
            return failure_reply(error)
        if body is not None:
            request.body = body
            return handle(request)
    return _Inflating(request, settings, handle)


class _Inflating:
    """Inflates a large body on another thread, and then runs its handler."""

    _respond: Callable[[Reply], None]
    _stage: ThreadTask | Pending

    def __init__(self, request: Request, settings: HttpSettings, handle: Handle) -> None:
        self._request = request
        self._engine = settings.engine
        self._limit = settings.max_body_bytes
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
            admit_body(self._engine, self._request, len(body))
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
