"""`pyruntime.Response`: a model's outputs, copied out of the pool for the caller."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime import _core
from pyruntime._worker import Tensor, bf16_tensor, deserialize_strings
from pyruntime.common.datatypes import DTYPES


class Response(Mapping[str, NDArray[Any]]):
    """The outputs by name. BYTES is an object array of `bytes`, and BF16 its bits as uint16."""

    def __init__(self, reply: _core.Packet) -> None:
        self.model: str = reply.model
        self.version: int = reply.version
        self.request_id: str = reply.context.id
        self.parameters: dict[str, bool | int | float | str] = reply.parameters
        self._outputs = [
            (one.name, one.datatype, _copied(one), one.parameters) for one in reply.tensors
        ]
        self._arrays: dict[str, NDArray[Any]] = {}
        for name, _, array, _ in self._outputs:
            self._arrays.setdefault(name, array)

    @property
    def tensors(self) -> list[Tensor]:
        """Every output in order, even if a name repeats, with its datatype and parameters."""
        return [
            (bf16_tensor if datatype == "BF16" else Tensor)(name, array, parameters)
            for name, datatype, array, parameters in self._outputs
        ]

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Response({self.model!r}, {self._arrays!r})"


def _copied(tensor: _core.Tensor) -> NDArray[Any]:
    """A view would hold pool memory for as long as the caller liked, and a fork would share it."""
    if tensor.datatype == "BYTES":
        return deserialize_strings(bytes(tensor.data)).reshape(tensor.shape)
    return np.frombuffer(tensor.data, DTYPES[tensor.datatype]).reshape(tensor.shape).copy()
