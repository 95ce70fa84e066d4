"""Pads the requests of a batch to one length, and cuts their outputs back to their own."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import count_copy
from pyruntime.backends.base import Config
from pyruntime.backends.common.arrays import AnyArray, Arrays, on_host, reshaped, split_rows
from pyruntime.backends.common.errors import RunError
from pyruntime.backends.common.model_tensors import configured_shape
from pyruntime.backends.common.parameters import Parameters
from pyruntime.common.padding import Padding, read_padding


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


class PaddedLayout:
    """Padding goes at the end, so a request's own elements keep their positions."""

    def __init__(self, config: Config, padding: Padding) -> None:
        self._padding = padding
        self._values: dict[str, int | float] = {}
        self._masks = set()
        for tensor in config["input"]:
            if padded := padding.inputs.get(name := tensor["name"]):
                is_bf16 = tensor["data_type"] == "TYPE_BF16"
                self._values[name] = _bf16_bits(padded.value) if is_bf16 else padded.value
                if is_mask(name) and padded.value == 0 and not is_bf16:
                    self._masks.add(name)

    @classmethod
    def of(cls, config: Config) -> PaddedLayout | None:
        """None if the configuration, which the server has validated, pads nothing."""
        inputs, outputs = (
            {tensor["name"]: configured_shape(tensor, config)[1:] for tensor in config[side]}
            for side in ("input", "output")
        )
        padding = read_padding(Parameters.of(config), inputs, outputs)
        return cls(config, padding) if padding else None

    def pads(self, name: str) -> bool:
        return name in self._values

    def key(self, inputs: Arrays) -> Hashable:
        """The same for all requests that may be padded. Any other joins only those of its shape."""
        lengths = self._lengths(inputs)
        length, limit = max(lengths, default=0), self._padding.max_length
        may_pad = (
            0 < length <= (limit or length)
            and min(lengths) == length
            and all(_is_plain_mask(on_host(inputs[name])) for name in self._masks & inputs.keys())
        )
        return may_pad or tuple(lengths)

    def differing_lengths(self, requests: Sequence[Arrays]) -> list[int] | None:
        """Of requests with one key. None if they need no padding."""
        lengths = [max(self._lengths(inputs), default=0) for inputs in requests]
        return lengths if min(lengths) != max(lengths) else None

    def join(self, name: str, parts: Sequence[AnyArray]) -> NDArray[Any]:
        """On the host, wherever the parts are."""
        axis = self._padding.inputs[name].axis
        shape = [sum(map(len, parts)), *parts[0].shape[1:]]
        shape[axis] = max(part.shape[axis] for part in parts)
        whole = np.full(shape, self._values[name], parts[0].dtype)
        start = 0
        for part in parts:
            whole[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = on_host(part)
            start += len(part)
        count_copy(whole.nbytes)
        return whole

    def split(
        self, name: str, output: AnyArray, counts: Sequence[int], lengths: Sequence[int]
    ) -> list[AnyArray]:
        """Each request's rows of an output, at its own length."""
        parts, axes = split_rows(name, output, counts), self._padding.outputs.get(name)
        if not axes:
            return parts
        if any(output.shape[axis : axis + 1] != (max(lengths),) for axis in axes):
            raise RunError(
                f"output {name!r} has shape {list(output.shape)}, so it cannot be cut back from "
                f"the padded length of {max(lengths)}; check trim_outputs"
            )
        return [_trimmed(part, axes, length) for part, length in zip(parts, lengths, strict=True)]

    def _lengths(self, inputs: Arrays) -> list[int]:
        padded = self._padding.inputs.items()
        return [inputs[name].shape[one.axis] for name, one in padded if name in inputs]


def _bf16_bits(value: float) -> int:
    return int(np.array(value, np.float32).view(np.uint32)) >> 16


def _is_plain_mask(mask: NDArray[Any]) -> bool:
    """Whether each row is one or more ones, and then only zeros.

    With any other, more zeros may matter. A row of zeros attends to all positions equally, and a
    model may look at the last column to see which side has been padded.
    """
    rows = mask.reshape(len(mask), -1)
    ones = rows == 1
    if ones.all():
        return True
    is_binary = (ones | (rows == 0)).all()
    return bool(is_binary and ones[:, :1].all() and (ones[:, :-1] >= ones[:, 1:]).all())


def _trimmed(part: AnyArray, axes: tuple[int, ...], length: int) -> AnyArray:
    if part.shape[axes[0]] == length:
        return part
    if axes == (1,) and len(part) == 1:  # a prefix of its memory, so it can stay on a GPU
        row = reshaped(part, part.shape[1:])[:length]
        return reshaped(row, (1, *row.shape))
    cut = (slice(length if axis in axes else None) for axis in range(len(part.shape)))
    return on_host(part)[tuple(cut)]
