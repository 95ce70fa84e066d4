"""Room in the bound on waiting bytes, for a body that no handler has seen yet, or has done with."""

from __future__ import annotations

import re
from urllib.parse import unquote

from pyruntime._core import Engine, Reservation, UnreadAnswer
from pyruntime.frontends.http.messages import Request

# A shorter body takes about what its connection does, and is admitted once it has been decoded.
MAX_UNRESERVED_BYTES = 16 << 10

_MODEL = re.compile(rb"[^?]*?/(?:models|pipelines)/([^/?:]+)(?:/versions/([0-9]+))?")


def reserve_body(engine: Engine, request: Request, size: int) -> None:
    """Makes the request's charge cover a body of this size. Raises Error if there is no room."""
    if size <= max(MAX_UNRESERVED_BYTES, request.reserved_bytes):
        return
    if request.reservation is None:
        request.reservation = Reservation.for_request(engine, *_model_of(request), size)
    else:
        request.reservation.grow(size - request.reserved_bytes)
    request.reserved_bytes = size


def reserve_answer(engine: Engine, request: Request, size: int) -> UnreadAnswer:
    return UnreadAnswer(engine, *_model_of(request), size)


def _model_of(request: Request) -> tuple[str, str]:
    """Only for sharing room out. Requests whose URL names no model share with one another."""
    found = _MODEL.match(request.url)
    return (unquote(found[1]), unquote(found[2] or b"")) if found else ("", "")
