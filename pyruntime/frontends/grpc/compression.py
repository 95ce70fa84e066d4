"""gzip and deflate messages for the native transport. zlib works without the GIL."""

from __future__ import annotations

import asyncio
import threading
import zlib

from pyruntime._core import MAX_GRPC_MESSAGE_BYTES, Code, Error
from pyruntime.common.compression import (
    CODINGS,
    MAX_DEFLATED_ON_LOOP,
    MAX_INFLATED_ON_LOOP,
    deflated,
)

# By --grpc-infer-response-compression-level.
LEVELS = {"low": 1, "medium": 6, "high": 9}

# A message counts as waiting only once it is inflated, so only one at a time may grow past this.
_MAX_INFLATED_TOGETHER = 64 << 20
_inflating_more = threading.Lock()


async def inflate(message: bytes, encoding: str, limit: int = MAX_GRPC_MESSAGE_BYTES) -> bytes:
    """Raises Error, as soon as the result passes `limit` if it does."""
    result = None
    if len(message) <= MAX_INFLATED_ON_LOOP:
        result = _inflate(message, encoding, min(limit, MAX_INFLATED_ON_LOOP))
    if result is None:
        result = await asyncio.to_thread(_inflate_large, message, encoding, limit)
    if result is None:
        raise Error(Code.INVALID_ARGUMENT, f"the message inflates past the limit of {limit} bytes")
    return result


async def deflate(message: bytes, encoding: str, level: int) -> bytes:
    if len(message) <= MAX_DEFLATED_ON_LOOP:
        return deflated(message, encoding.encode(), level)
    return await asyncio.to_thread(deflated, message, encoding.encode(), level)


def _inflate_large(message: bytes, encoding: str, limit: int) -> bytes | None:
    result = _inflate(message, encoding, min(limit, _MAX_INFLATED_TOGETHER))
    if result is not None or limit <= _MAX_INFLATED_TOGETHER:
        return result
    if not _inflating_more.acquire(blocking=False):
        problem = f"another message of over {_MAX_INFLATED_TOGETHER} bytes is being inflated"
        raise Error(Code.UNAVAILABLE, f"the server is overloaded: {problem}; try again later")
    try:
        return _inflate(message, encoding, limit)
    finally:
        _inflating_more.release()


def _inflate(message: bytes, encoding: str, limit: int) -> bytes | None:
    unpacker = zlib.decompressobj(CODINGS[encoding.encode()])
    try:
        result = unpacker.decompress(message, limit + 1)
    except zlib.error as error:
        raise _refusal(encoding, str(error)) from error
    if len(result) > limit:
        return None
    if not unpacker.eof:
        raise _refusal(encoding, "it is cut short")
    if unpacker.unused_data:
        raise _refusal(encoding, f"{len(unpacker.unused_data)} bytes follow its end")
    return result


def _refusal(encoding: str, problem: str) -> Error:
    return Error(Code.INVALID_ARGUMENT, f"the message is not valid {encoding}: {problem}")
