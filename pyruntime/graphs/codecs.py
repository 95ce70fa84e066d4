"""Converts packets to and from V2 messages. The core does that; this moves big ones off the loop.

Each function raises `Error` for a message that cannot be read or written. An encoder writes a
packet's tensors, and ignores its body and its failure.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from pyruntime import _core
from pyruntime._core import Encoding as Encoding
from pyruntime._core import Packet
from pyruntime.common import bulk

T = TypeVar("T")

# Beyond these sizes the work would hold the loop up for longer than a hop to a thread takes.
MAX_JSON_READ_ON_LOOP = 128 << 10
MAX_TENSOR_BYTES_PRINTED_ON_LOOP = 32 << 10
_MAX_COPIED_ON_LOOP = 1 << 20
_MAX_WRITTEN = {
    Encoding.JSON: MAX_TENSOR_BYTES_PRINTED_ON_LOOP,
    Encoding.PROTO: _MAX_COPIED_ON_LOOP,
}


async def decode_request(
    template: Packet, message: bytes | bytearray, encoding: Encoding, json_size: int | None = None
) -> Packet:
    """The context is the message's, with the headers and the key of `template`'s."""
    work = partial(_core.decode_request, template, message, encoding, json_size)
    return await run_codec(work, _is_slow_to_read(message, encoding, json_size))


async def decode_response(
    template: Packet, message: bytes, encoding: Encoding, json_size: int | None = None
) -> Packet:
    """The context is `template`'s, and so is the model if the message names none."""
    work = partial(_core.decode_response, template, message, encoding, json_size)
    return await run_codec(work, _is_slow_to_read(message, encoding, json_size))


async def encode_request(
    packet: Packet, encoding: Encoding, model: str = "", version: str = ""
) -> bytes:
    """Only protobuf has a field for the model and its version."""
    work = partial(_core.encode_request, packet, encoding, model, version)
    return await run_codec(work, packet.nbytes > _MAX_WRITTEN[encoding])


async def encode_binary_request(packet: Packet) -> tuple[bytes, int]:
    """A body that sends and asks for binary tensors, and the size of its JSON part."""
    work = partial(_core.encode_binary_request, packet)
    return await run_codec(work, packet.nbytes > _MAX_COPIED_ON_LOOP)


async def encode_response(packet: Packet, encoding: Encoding) -> bytes:
    work = partial(_core.encode_response, packet, encoding)
    return await run_codec(work, packet.nbytes > _MAX_WRITTEN[encoding])


async def run_codec(work: Callable[[bool], T], is_slow: bool) -> T:
    """`work` is told whether it is off the loop."""
    return await bulk.run(work, True) if is_slow else work(False)


def _is_slow_to_read(message: bytes | bytearray, encoding: Encoding, json_size: int | None) -> bool:
    if len(message) > _MAX_COPIED_ON_LOOP:
        return True
    return encoding is Encoding.JSON and (json_size or len(message)) > MAX_JSON_READ_ON_LOOP
