"""Between the protocol's tensors and NumPy's arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import deserialize_strings, serialize_strings
from pyruntime.common.datatypes import DATATYPES, DTYPES
from pyruntime.common.transcript import Tensor


def to_tensor(name: str, array: NDArray[Any]) -> Tensor:
    """Raises ValueError for a dtype that the protocol lacks."""
    if array.dtype.kind in "SUO":
        datatype, data = "BYTES", serialize_strings(array)
    elif array.dtype in DATATYPES:
        datatype, data = DATATYPES[array.dtype], array.tobytes()
    else:
        raise ValueError(f"{name!r} has the dtype {array.dtype}, which no model takes")
    return Tensor(name, datatype, list(array.shape), memoryview(data))


def elements_of(tensor: Tensor) -> NDArray[Any]:
    """Flat."""
    if tensor.datatype == "BYTES":
        return deserialize_strings(bytes(tensor.data))
    if tensor.datatype == "BF16":
        return (np.frombuffer(tensor.data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(tensor.data, DTYPES[tensor.datatype])
