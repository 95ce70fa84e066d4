"""What passes between an HTTP connection and its routes."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import msgspec

from pyruntime._core import Code, Engine, Error, Reservation, SharedRegions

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


class KnownHead(NamedTuple):
    """What the parser made of a request line and its headers."""

    method: bytes
    url: bytes
    headers: dict[bytes, bytes]
    forwarded: tuple[tuple[bytes, bytes], ...]
    body_size: int


@dataclass(frozen=True, slots=True)
class Intake:
    """How an endpoint takes its requests."""

    engine: Engine  # which bounds the bytes that wait
    max_body_bytes: int = 64 << 20  # as sent, and again once it is decompressed
    forward_pattern: re.Pattern[str] | None = None  # finds the headers that become parameters
    # Asked about each new head before its body is read. The same head must get the same verdict.
    refusal: Callable[[Request], Reply | None] = lambda _: None
    regions: SharedRegions | None = None  # None where shared memory is off
    known_heads: dict[bytes, KnownHead] = field(default_factory=dict)  # see RequestReader.feed


class Source(Protocol):
    """What makes a streamed body, and can wait for a slow reader."""

    def pause(self) -> None: ...

    def resume(self) -> None: ...

    def is_in_the_way(self) -> bool:
        """Whether others have waited for its reader since this was last asked."""


@dataclass(slots=True)
class Reply:
    status: int
    body: bytes | memoryview = b""
    # Whole lines, with no client's text but headers that the parser has checked.
    headers: bytes = b""
    more: Source | None = None  # the body goes on in that of the next Reply


@dataclass(slots=True)
class Request:
    method: bytes = b""
    url: bytes = b""
    headers: dict[bytes, bytes] = field(default_factory=dict)  # names are in lower case
    body: bytearray = field(default_factory=bytearray)
    forwarded: tuple[tuple[bytes, bytes], ...] = ()  # names are as the client wrote them
    keeps_alive: bool = False
    takes_chunks: bool = True  # HTTP/1.0 has none
    refusal: Reply | None = None  # the answer to a request that is not taken in
    replaced: list[tuple[bytes, bytes]] | None = None  # headers whose names came again
    regions: SharedRegions | None = None  # those of the client's user
    reservation: Reservation | None = None  # for a large body, until its call takes that over
    reserved_bytes: int = 0

    def all_headers(self) -> list[tuple[bytes, bytes]]:
        headers = (*(self.replaced or ()), *self.headers.items())
        return [(name, value.rstrip()) for name, value in headers]


class Pending(Protocol):
    """A reply that takes time."""

    def start(self, respond: Callable[[Reply], None]) -> None:
        """Calls `respond`, perhaps before returning, until a reply has no `more` or a cancel."""

    def cancel(self) -> None: ...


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
