"""Reads the JSON of requests other than inference. `expected` describes a good body, for errors."""

from __future__ import annotations

from typing import TypeVar

import msgspec

from pyruntime._core import Code, Error

_MAX_SMALL_BYTES = 64 << 10

_Body = TypeVar("_Body")


def decode(text: bytearray | msgspec.Raw, shape: type[_Body], expected: str) -> _Body:
    """No text at all reads as an empty object."""
    try:
        return msgspec.json.decode(text or b"{}", type=shape)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise Error(Code.INVALID_ARGUMENT, f"expected {expected}: {error}") from error


def decode_small(body: bytearray, shape: type[_Body], expected: str) -> _Body:
    if len(body) > _MAX_SMALL_BYTES:
        raise Error(Code.INVALID_ARGUMENT, f"expected {expected}; found {len(body)} bytes")
    return decode(body, shape, expected)
