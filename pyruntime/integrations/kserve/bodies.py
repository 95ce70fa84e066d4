"""Converts between a packet's tensors and the JSON body, V1 or V2, that KServe would send.

Each function raises `Error` for what cannot be read or written.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from pyruntime import _core
from pyruntime._core import Code, Error, Outline, Packet
from pyruntime.graphs import codecs
from pyruntime.graphs.codecs import MAX_JSON_READ_ON_LOOP, Encoding, run_codec
from pyruntime.integrations.kserve import v1_codec

_ANYTHING = v1_codec.ModelInputs()
_MAX_EXCERPT_BYTES = 200


async def outline(body: bytes) -> Outline:
    return await run_codec(partial(_core.outline_json, body), len(body) > MAX_JSON_READ_ON_LOOP)


async def outline_if_json(body: bytes) -> Outline | None:
    try:
        return await outline(body)
    except Error:
        return None


def is_v2_response(found: Outline) -> bool:
    return found.is_v2 and "inputs" not in found.members


def excerpt(body: bytes) -> str:
    """The start of a body, for an error message."""
    text = body[:_MAX_EXCERPT_BYTES].decode(errors="replace")
    return f"{text if text.isprintable() else repr(text)}{'...' * (len(body) > _MAX_EXCERPT_BYTES)}"


async def to_v2(packet: Packet) -> bytes:
    encode = codecs.encode_response if packet.model else codecs.encode_request
    return await encode(packet, Encoding.JSON)


async def to_json(packet: Packet, write_v2: Callable[[Packet], Awaitable[bytes]] = to_v2) -> bytes:
    """A body is left as it is, whether or not it is JSON."""
    if parts := packet.parts:
        keyed = {key: msgspec.Raw(await to_json(part, write_v2)) for key, part in parts}
        return msgspec.json.encode(keyed)
    if (body := packet.body) is not None:
        return body
    if packet.code is not Code.OK:
        return msgspec.json.encode({"error": packet.message})
    if packet.is_v1:
        return await v1_codec.encode(packet, "predictions" if packet.model else "instances")
    return await write_v2(packet)


async def to_inputs(packet: Packet, inputs: v1_codec.ModelInputs = _ANYTHING) -> Packet:
    """What a model can be called with. V1's numbers take the types of its `inputs`."""
    if packet.parts:
        packet = await to_tensors(packet)
    elif (body := packet.body) is not None:
        return await _decode(packet, body, inputs, v1_codec.UNNAMED_INPUT)
    return await v1_codec.cast(packet, inputs) if packet.is_v1 else packet


async def to_tensors(packet: Packet) -> Packet:
    """With no body and no parts. A part that failed becomes the parameter `KEY.error`."""
    if parts := packet.parts:
        tensors = []
        parameters: dict[str, _core.Value] = {}
        is_v1 = False
        for key, part in parts:
            if part.code is not Code.OK:
                parameters[f"{key}.error"] = part.message
                continue
            flat = await to_tensors(part)
            tensors += [tensor.renamed(f"{key}.{tensor.name}") for tensor in flat.tensors]
            parameters |= {f"{key}.{name}": value for name, value in flat.parameters.items()}
            is_v1 |= flat.is_v1
        return packet.replace(tensors=tensors, parts=(), parameters=parameters, is_v1=is_v1)
    if (body := packet.body) is not None:
        return await _decode(packet, body, _ANYTHING, None)
    return packet


async def _decode(
    template: Packet, body: bytes, inputs: v1_codec.ModelInputs, sole_name: str | None
) -> Packet:
    """Without a `sole_name`, a tensor that has none is named after the member that held it."""
    found = await outline(body)
    if is_v2_response(found):
        return await codecs.decode_response(template, body, Encoding.JSON)
    if found.is_v2:
        request = await codecs.decode_request(template, body, Encoding.JSON)
        if not (forwarded := template.context.parameters):  # headers, which outrank the body's own
            return request
        parameters = request.context.parameters | forwarded
        return request.replace(context=request.context.replace(parameters=parameters))
    members = found.members
    for key in ("instances", "inputs", "predictions", "outputs"):
        if key in members:
            return await v1_codec.decode(template, body, key, inputs, sole_name or key)
    raise Error(
        Code.INVALID_ARGUMENT,
        "expected a JSON object with 'instances', 'predictions', or V2's 'inputs' or 'outputs'; "
        f"found {excerpt(body) or 'an empty body'}",
    )
