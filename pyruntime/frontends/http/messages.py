"""The requests and replies that pass between an HTTP connection and its handlers."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, final
from urllib.parse import unquote

import msgspec

from pyruntime._core import (
    MAX_UNRESERVED_HTTP_BYTES,
    Code,
    Engine,
    Error,
    Reservation,
    SharedRegions,
    choose_model,
)

log = logging.getLogger("pyruntime")

JSON = b"Content-Type: application/json\r\n"

_STATUSES = {
    Code.UNKNOWN: 400,
    Code.INVALID_ARGUMENT: 400,
    Code.ALREADY_EXISTS: 400,
    Code.CANCELLED: 400,
    Code.NOT_FOUND: 404,
    Code.INTERNAL: 500,
    Code.UNSUPPORTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
    Code.STEP_FAILED: 400,
}


_MODEL_IN_URL = re.compile(rb"[^?]*?/(?:models|pipelines)/([^/?:]+)(?:/versions/([0-9]+))?")


@dataclass(frozen=True, slots=True)
class HttpSettings:
    """What all connections of one HTTP endpoint share."""

    engine: Engine
    max_body_bytes: int = 64 << 20  # as sent, and again once it is decompressed
    forward_pattern: re.Pattern[str] | None = None  # finds the headers that become parameters
    # The endpoint's guard, which sees each request before its body is read.
    refusal: Callable[[Request], Reply | None] = lambda _: None
    regions: SharedRegions | None = None  # None where shared memory is off


class BodyStream(Protocol):
    """The producer of a streamed reply, which the connection pauses while its socket is full."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def has_blocked_others(self) -> bool:
        """Whether others have had to wait for its client since the last call."""


# These two are Structs because one is built several times faster than a dataclass.
@final
class Reply(msgspec.Struct):
    status: int
    body: bytes | memoryview = b""
    # Whole lines. The only text from a client that may go here is a header that has been parsed.
    headers: bytes = b""
    more: BodyStream | None = None  # the body goes on in that of the next Reply


class Request(msgspec.Struct):
    method: bytes = b""
    url: bytes = b""
    headers: dict[bytes, bytes] = {}  # names are in lower case
    body: bytearray = bytearray()
    forwarded: tuple[tuple[bytes, bytes], ...] = ()  # names are as the client wrote them
    keeps_alive: bool = True
    takes_chunks: bool = True  # HTTP/1.0 has none
    refusal: Reply | None = None  # set if the reader has refused it, so that no handler runs
    replaced: list[tuple[bytes, bytes]] | None = None  # earlier values of repeated headers
    regions: SharedRegions | None = None  # those of the client's user
    reservation: Reservation | None = None  # for a large body, until its call takes that over

    def all_headers(self) -> list[tuple[bytes, bytes]]:
        headers = (*(self.replaced or ()), *self.headers.items())
        return [(name, value.rstrip()) for name, value in headers]


class Pending(Protocol):
    """What a handler returns if its reply takes time."""

    def start(self, respond: Callable[[Reply], None]) -> None:
        """Calls `respond`, perhaps before returning, and again after each reply that has `more`."""

    def cancel(self) -> None:
        """The client has left, so `respond` must not be called again."""


def json_reply(value: object) -> Reply:
    return Reply(200, msgspec.json.encode(value), JSON)


def error_reply(status: int, message: str, headers: bytes = b"") -> Reply:
    return Reply(status, msgspec.json.encode({"error": message}), JSON + headers)


def too_large_reply(what: str, limit: int) -> Reply:
    return error_reply(
        413,
        f"{what} exceeds the maximum allowed input size of {limit} bytes; "
        "use --http-max-input-size to increase the limit",
    )


def failure_reply(error: BaseException) -> Reply:
    """Anything but an Error is the server's own fault, and is logged."""
    if isinstance(error, Error):
        code, message = error.args
        return error_reply(_STATUSES[code], message)
    log.error("an HTTP request failed", exc_info=error)
    return error_reply(500, "the request failed; see the server's log")


def quoted(text: bytes) -> str:
    """The start of a client's text, for an error message."""
    return repr(text[:200].decode(errors="replace"))


def check_seldon_model(request: Request, name: str) -> None:
    """Raises Error if a Seldon-Model header names another model than the path does."""
    choose_model(request.headers.get(b"seldon-model", b"").rstrip(), name)


def json_size_of(request: Request) -> int | None:
    """The size of the JSON at the start of a body that has binary tensors after it."""
    text = request.headers.get(b"inference-header-content-length")
    if text is None:
        return None
    text, size = text.strip(), len(request.body)
    if not (text.isdigit() and len(text) < 20 and int(text) <= size):
        raise Error(
            Code.INVALID_ARGUMENT,
            f"Inference-Header-Content-Length is {quoted(text)}; "
            f"expected the size of the JSON that starts the body's {size} bytes",
        )
    return int(text)


def admit_body(engine: Engine, request: Request, size: int) -> None:
    """Reserves memory for a body, by the rules of csrc/frontend/admission.h, or raises Error."""
    if request.reservation is not None:
        request.reservation.admit_larger(size)
    elif size > MAX_UNRESERVED_HTTP_BYTES:
        request.reservation = Reservation.admit_arriving(engine, *model_in_url(request), size)


def model_in_url(request: Request) -> tuple[str, str]:
    """The name and version whose quota the request counts against. Both may be empty."""
    found = _MODEL_IN_URL.match(request.url)
    return (unquote(found[1]), unquote(found[2] or b"")) if found else ("", "")
