"""Converts packets to and from V2 messages. The core does that; this moves big ones off the loop.

Each function raises `Error` for a message that cannot be read or written. An encoder writes a
packet's tensors, and ignores its body and its failure.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pyruntime import _core
from pyruntime._core import Encoding as Encoding
from pyruntime._core import Packet

T = TypeVar("T")

# Beyond these sizes the work would hold the loop up for longer than a hop to a thread takes.
MAX_JSON_READ_ON_LOOP = 128 << 10
MAX_TENSOR_BYTES_PRINTED_ON_LOOP = 32 << 10
_MAX_READ = {Encoding.JSON: MAX_JSON_READ_ON_LOOP, Encoding.PROTO: 1 << 20}
_MAX_WRITTEN = {Encoding.JSON: MAX_TENSOR_BYTES_PRINTED_ON_LOOP, Encoding.PROTO: 1 << 20}


async def decode_request(
    template: Packet, message: bytes | bytearray, encoding: Encoding, json_size: int | None = None
) -> Packet:
    """The context is the message's, with the headers and the key of `template`'s."""
    work = partial(_core.decode_request, template, message, encoding, json_size)
    return await run_codec(work, len(message) > _MAX_READ[encoding])


async def decode_response(template: Packet, message: bytes, encoding: Encoding) -> Packet:
    """The context is `template`'s, and so is the model if the message names none."""
    work = partial(_core.decode_response, template, message, encoding, None)
    return await run_codec(work, len(message) > _MAX_READ[encoding])


async def encode_request(
    packet: Packet, encoding: Encoding, model: str = "", version: str = ""
) -> bytes:
    """Only protobuf has a field for the model and its version."""
    work = partial(_core.encode_request, packet, encoding, model, version)
    return await run_codec(work, packet.nbytes > _MAX_WRITTEN[encoding])


async def encode_response(packet: Packet, encoding: Encoding) -> bytes:
    work = partial(_core.encode_response, packet, encoding)
    return await run_codec(work, packet.nbytes > _MAX_WRITTEN[encoding])


async def run_codec(work: Callable[[bool], T], is_slow: bool) -> T:
    """`work` is told whether it is off the loop."""
    if not is_slow:
        return work(False)
    held = [work]
    done = asyncio.get_running_loop().run_in_executor(None, lambda: held[0](True))
    # The packet is released on the loop, which owns the pool, and only after the thread ends.
    done.add_done_callback(partial(_release, held))
    return await asyncio.shield(done)


def _release(held: list[Callable[[bool], T]], done: asyncio.Future[T]) -> None:
    held.clear()
    if not done.cancelled():
        done.exception()  # nobody may be waiting for it any more
