"""The requests and replies that pass between an HTTP connection and its handlers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Protocol, final

import msgspec

from pyruntime import _core
from pyruntime._core import Error, Reservation, SharedRegions, choose_model, http_status

log = logging.getLogger("pyruntime")

JSON = b"Content-Type: application/json\r\n"

# A large body stays where it was received, and is read through a view.
Body = bytes | bytearray | memoryview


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
    replaced: Sequence[tuple[bytes, bytes]] = ()  # earlier values of repeated headers
    body: Body = b""
    forwarded: Sequence[tuple[bytes, bytes]] = ()  # names are as the client wrote them
    # For a large body, until its call takes that over.
    reservation: Reservation = msgspec.field(default_factory=Reservation)
    regions: SharedRegions | None = None  # those of the client's user

    def all_headers(self) -> list[tuple[bytes, bytes]]:
        return [*self.replaced, *self.headers.items()]

    def take_body(self) -> Body:
        """So that it is freed as soon as it has been decoded."""
        body, self.body = self.body, b""
        return body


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
        return error_reply(http_status(code), message)
    log.error("an HTTP request failed", exc_info=error)
    return error_reply(500, "the request failed; see the server's log")


def quoted(text: bytes) -> str:
    """The start of a client's text, for an error message."""
    return repr(text[:200].decode(errors="replace"))


def check_seldon_model(request: Request, name: str) -> None:
    """Raises Error if a Seldon-Model header names another model than the path does."""
    choose_model(request.headers.get(b"seldon-model", b""), name)


def json_size_of(request: Request) -> int | None:
    """The size of the JSON at the start of a body that has binary tensors after it."""
    header = request.headers.get(b"inference-header-content-length")
    return _core.json_size_of(header, len(request.body))
