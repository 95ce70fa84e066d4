"""gzip and deflate for HTTP and gRPC. zlib releases the GIL, so large bodies can use a thread."""

import zlib

from pyruntime._core import Code, Error

# Each coding's `wbits`. HTTP's "deflate" is the zlib format.
CODINGS = {b"gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
MAX_INFLATED_ON_LOOP = 32 << 10
MAX_DEFLATED_ON_LOOP = 8 << 10

_EITHER_FORMAT = 32 + zlib.MAX_WBITS
_PIECE_BYTES = 64 << 10
_MAX_MEMBERS = 4096  # each costs far more to start than its 20 bytes cost to send


def inflated(body: bytes | bytearray | memoryview, limit: int) -> bytearray | None:
    """Gives up, with None, as soon as the result passes `limit`."""
    result = bytearray()
    inflater, members = zlib.decompressobj(_EITHER_FORMAT), 1
    try:
        # In pieces, because zlib copies the input that it leaves unread.
        for start in range(0, len(body), _PIECE_BYTES):
            piece = bytes(body[start : start + _PIECE_BYTES])
            while piece:
                if inflater.eof:  # gzip files may be joined end to end
                    inflater, members = zlib.decompressobj(_EITHER_FORMAT), members + 1
                if members > _MAX_MEMBERS:
                    raise _invalid_body(f"it has more than {_MAX_MEMBERS} members")
                result += inflater.decompress(piece, min(limit + 1 - len(result), 1 << 20))
                if len(result) > limit:
                    return None
                piece = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    except zlib.error as error:
        raise _invalid_body(str(error)) from error
    if body and not inflater.eof:
        raise _invalid_body("it is cut short")
    return result


def deflated(body: bytes | memoryview, coding: bytes, level: int) -> bytes:
    deflater = zlib.compressobj(level, wbits=CODINGS[coding])
    return deflater.compress(body) + deflater.flush()


def _invalid_body(problem: str) -> Error:
    return Error(Code.INVALID_ARGUMENT, f"the body does not match its Content-Encoding: {problem}")
