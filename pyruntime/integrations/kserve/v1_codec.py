"""KServe's V1 protocol: `instances` become a model's inputs, and its outputs `predictions`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from pyruntime import _core
from pyruntime._core import Packet, Tensor, TensorSpec
from pyruntime.config.schema import ModelConfig
from pyruntime.config.tensors import client_shape
from pyruntime.graphs.codecs import (
    MAX_JSON_READ_ON_LOOP,
    MAX_TENSOR_BYTES_PRINTED_ON_LOOP,
    run_codec,
)

UNNAMED_INPUT = "input-0"  # for a model that declares no input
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


async def decode(
    template: Packet, body: bytes, key: str, inputs: ModelInputs, sole_name: str = UNNAMED_INPUT
) -> Packet:
    """The tensors in the body's member `key`, as a request with `template`'s context."""
    work = partial(_core.decode_v1, template, body, key, inputs.specs, sole_name)
    return await run_codec(work, len(body) > MAX_JSON_READ_ON_LOOP)


async def encode(packet: Packet, key: str) -> bytes:
    """A body whose only member, `key`, holds the packet's own tensors."""
    work = partial(_core.encode_v1, packet, key)
    return await run_codec(work, packet.nbytes > MAX_TENSOR_BYTES_PRINTED_ON_LOOP)


async def cast(packet: Packet, inputs: ModelInputs) -> Packet:
    """The request that printing these tensors and reading them back would give, with no text."""
    matched = packet.replace(tensors=inputs.matched(packet.tensors), parts=())
    work = partial(_core.cast_v1, matched, inputs.specs)
    return await run_codec(work, packet.nbytes > _MAX_CAST_ON_LOOP)
