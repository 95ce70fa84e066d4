"""Reads the two headers that several inference routes share."""

from __future__ import annotations

from pyruntime._core import Code, Error, choose_model
from pyruntime.frontends.http.messages import Request, quoted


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
