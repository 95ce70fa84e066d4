"""Reads the datatype and shape of a tensor that a configuration declares."""

from collections.abc import Sequence
from typing import Any

from pyruntime.config.schema import POOL, Message, ModelConfig

DATA_TYPES: dict[str, int] = {
    one.name: one.number for one in POOL.FindEnumTypeByName("inference.DataType").values
}
_TYPE_NAMES = {number: name for name, number in DATA_TYPES.items() if number}


def type_name(message: Message) -> str:
    """Of its `data_type`, such as "TYPE_FP32". Empty if that is unset or unknown."""
    return _TYPE_NAMES.get(message.data_type, "")


def element_bytes(datatype: str) -> int:
    """Of any but "TYPE_STRING"."""
    return 1 if datatype == "TYPE_BOOL" else int("".join(filter(str.isdigit, datatype))) // 8


def client_shape(tensor: Message, config: ModelConfig) -> list[int]:
    """Of one of the model's inputs or outputs, with the batch axis."""
    return [-1, *tensor.dims] if config.max_batch_size else [*tensor.dims]


def model_dims(tensor: Message) -> list[int]:
    """After its `reshape`, without the batch axis."""
    return list(tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims)


def fits(shape: Sequence[int], dims: Sequence[int]) -> bool:
    return len(shape) == len(dims) and all(b in (-1, a) for a, b in zip(shape, dims, strict=True))


def tensor_metadata(tensor: Message, config: ModelConfig) -> dict[str, Any]:
    """One of a model's inputs or outputs, as clients see it."""
    datatype = (type_name(tensor) or "TYPE_INVALID").removeprefix("TYPE_")
    return {
        "name": tensor.name,
        "datatype": "BYTES" if datatype == "STRING" else datatype,
        "shape": client_shape(tensor, config),
    }
