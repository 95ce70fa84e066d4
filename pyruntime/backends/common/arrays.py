"""Helpers for the arrays that backends pass to a framework, on the host or on a GPU."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import DeviceArray, count_copy, to_device, to_host
from pyruntime.backends.common.errors import RunError
from pyruntime.common.datatypes import DATATYPES

# By tensor name. BYTES is an object array of bytes, and BF16 is its bits as uint16.
Arrays = dict[str, NDArray[Any]]
# A NumPy array or, for a model on a GPU, a DeviceArray, which may then be among `Arrays` too.
AnyArray = Any

Shape = tuple[int, ...]
Shapes = dict[str, Shape]

# The most elements in an input that a backend makes up in order to probe its model.
MAX_SYNTHETIC_ELEMENTS = 1 << 24
_DEVICE_ALIGNMENT = 256  # cudaMalloc's, which libraries' kernels rely on


def on_device(array: AnyArray, device: int) -> DeviceArray:
    """The array itself if it is on that GPU and aligned, or else a copy that is."""
    placed = to_device(array, device)
    return placed.copy() if placed.address % _DEVICE_ALIGNMENT else placed


def on_host(array: AnyArray) -> AnyArray:
    return to_host(array) if isinstance(array, DeviceArray) else array


def address_of(array: AnyArray) -> int:
    return array.address if isinstance(array, DeviceArray) else int(array.ctypes.data)


def cast(name: str, output: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Casts an output to its declared type. Raises RunError if that does more than round floats."""
    if output.dtype == dtype or dtype.hasobject:
        return output.astype(dtype, copy=False)
    problem = f"output {name!r} is declared as {DATATYPES[dtype]}, which cannot hold"
    try:
        with np.errstate(all="ignore"):
            has_texts = output.dtype.hasobject and any(isinstance(one, str) for one in output.flat)
            if output.dtype.kind in "SU" or has_texts:
                output = output.astype(np.int64 if dtype.kind in "iub" else np.float64)
            result = output.astype(dtype)
            if dtype.kind == "f" and output.dtype.kind in "fO":
                changed = np.isinf(result) & ~np.isinf(output.astype(np.float64))
            else:
                changed = result != output
    except (ValueError, TypeError, OverflowError) as error:
        raise RunError(f"{problem} the model's result: {error}") from None
    if changed.any():
        raise RunError(f"{problem} the model's {output[changed].tolist()[0]!r}")
    return result


def reshaped(array: AnyArray, shape: Sequence[int]) -> AnyArray:
    if array.shape == shape:
        return array
    return array.view(shape) if isinstance(array, DeviceArray) else array.reshape(shape)


def one_row(like: AnyArray, text: str | bytes, number: int) -> NDArray[Any]:
    """A row as wide as those of `like`, filled with whichever value suits its type."""
    return np.full((1, *like.shape[1:]), text if like.dtype.hasobject else number, like.dtype)


def join(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Concatenates along the first axis. A single part is returned without a copy."""
    if len(parts) == 1:
        return parts[0]
    whole = np.concatenate(parts)
    if not whole.dtype.hasobject:  # joining strings copies only references to them
        count_copy(whole.nbytes)
    return whole


def split_rows(name: str, output: AnyArray, counts: Sequence[int]) -> list[AnyArray]:
    """Each request's rows of a batch's output."""
    check_rows(name, output, sum(counts))
    ends = itertools.accumulate(counts, initial=0)
    return [output[start:end] for start, end in itertools.pairwise(ends)]


def check_rows(name: str, output: AnyArray, rows: int) -> None:
    if output.shape[:1] != (rows,):
        raise RunError(
            f"output {name!r} has shape {list(output.shape)} for a batch of {rows}; its first "
            "dimension must be the batch's size, or the model needs max_batch_size: 0"
        )
