"""Converts between a packet's tensors and the JSON body, V1 or V2, that KServe would send. In V1,
`instances` become a model's inputs, and its outputs become `predictions`.

Each function raises `Error` for what cannot be read or written.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import msgspec

from pyruntime import _core
from pyruntime._core import Code, Error, Outline, Packet, Tensor, TensorSpec
from pyruntime.config.schema import ModelConfig
from pyruntime.config.tensors import client_shape
from pyruntime.graphs import codecs
from pyruntime.graphs.codecs import MAX_JSON_READ_ON_LOOP, Encoding, run_codec

_MAX_EXCERPT_BYTES = 200

_UNNAMED_INPUT = "input-0"  # for a model that declares no input
_MAX_CAST_ON_LOOP = 128 << 10


class ModelInputs:
    """What a model takes. Without a configuration, or inputs in it, that is anything."""

    def __init__(self, config: ModelConfig | None = None) -> None:
        declared = config.input if config is not None else ()
        self.names = [one.name for one in declared]
        self.required = [one.name for one in declared if not one.optional]
        self.specs = [
            TensorSpec(one.name, one.data_type, client_shape(one, config), None, one.optional)
            for one in declared
        ]

    def matched(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Those that it takes by name, or else a sole tensor as its sole input."""
        named = [tensor for tensor in tensors if tensor.name in self.names]
        sole = self.required or self.names
        if not named and len(tensors) == len(sole) == 1:
            return [tensors[0].renamed(sole[0])]
        return named or tensors


_ANYTHING = ModelInputs()


async def _outline(body: bytes) -> Outline:
    return await run_codec(partial(_core.outline_json, body), len(body) > MAX_JSON_READ_ON_LOOP)


async def outline_if_json(body: bytes) -> Outline | None:
    try:
        return await _outline(body)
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
        return await to_v1(packet, "predictions" if packet.model else "instances")
    return await write_v2(packet)


async def to_inputs(packet: Packet, inputs: ModelInputs = _ANYTHING) -> Packet:
    """What a model can be called with. V1's numbers take the types of its `inputs`."""
    if packet.parts:
        packet = await to_tensors(packet)
    elif (body := packet.body) is not None:
        return await _decode(packet, body, inputs, _UNNAMED_INPUT)
    return await _cast_v1(packet, inputs) if packet.is_v1 else packet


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
    template: Packet, body: bytes, inputs: ModelInputs, sole_name: str | None
) -> Packet:
    """Without a `sole_name`, a tensor that has none is named after the member that held it."""
    found = await _outline(body)
    if is_v2_response(found):
        return await codecs.decode_response(template, body, Encoding.JSON)
    if found.is_v2:
        request = await codecs.decode_request(template, body, Encoding.JSON)
        if not (forwarded := template.context.parameters):  # headers, which outrank the body's own
            return request
        parameters = request.context.parameters | forwarded
        return request.replace(context=request.context.replace(parameters=parameters))
    for key in ("instances", "inputs", "predictions", "outputs"):
        if key in found.members:
            work = partial(_core.decode_v1, template, body, key, inputs.specs, sole_name or key)
            return await run_codec(work, len(body) > MAX_JSON_READ_ON_LOOP)
    raise Error(
        Code.INVALID_ARGUMENT,
        "expected a JSON object with 'instances', 'predictions', or V2's 'inputs' or 'outputs'; "
        f"found {excerpt(body) or 'an empty body'}",
    )


async def to_v1(packet: Packet, key: str) -> bytes:
    """A body whose only member, `key`, holds the packet's own tensors."""
    work = partial(_core.encode_v1, packet, key)
    return await run_codec(work, packet.nbytes > codecs.MAX_TENSOR_BYTES_PRINTED_ON_LOOP)


async def _cast_v1(packet: Packet, inputs: ModelInputs) -> Packet:
    """The request that printing these tensors and reading them back would give, with no text."""
    matched = packet.replace(tensors=inputs.matched(packet.tensors), parts=())
    work = partial(_core.cast_v1, matched, inputs.specs)
    return await run_codec(work, packet.nbytes > _MAX_CAST_ON_LOOP)
