"""Counts HTTP bodies against the memory limit. csrc/frontend/admission.h has the rules."""

from __future__ import annotations

import re
from urllib.parse import unquote

from pyruntime._core import MAX_UNRESERVED_HTTP_BYTES, Engine, Reservation
from pyruntime.frontends.http.messages import Request

_MODEL = re.compile(rb"[^?]*?/(?:models|pipelines)/([^/?:]+)(?:/versions/([0-9]+))?")


def admit_body(engine: Engine, request: Request, size: int) -> None:
    """Reserves memory for a body of this size. Raises Error if it does not fit."""
    if request.reservation is not None:
        request.reservation.admit_larger(size)
    elif size > MAX_UNRESERVED_HTTP_BYTES:
        request.reservation = Reservation.admit_arriving(engine, *model_in_url(request), size)


def model_in_url(request: Request) -> tuple[str, str]:
    """The name and version whose quota the request counts against. Both may be empty."""
    found = _MODEL.match(request.url)
    return (unquote(found[1]), unquote(found[2] or b"")) if found else ("", "")
