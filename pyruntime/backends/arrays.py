"""What the backends that run a function of arrays have in common."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import DeviceArray, InferenceResponse, TritonError, count_copy
from pyruntime.backends.base import Config

# By tensor name. BYTES is an object array of bytes, and BF16 is its bits as uint16.
Arrays = dict[str, NDArray[Any]]
# A NumPy array or, for a model on a GPU, a DeviceArray, which may then be among `Arrays` too.
AnyArray = Any


class RunError(Exception):
    """A model could not compute these inputs. The client gets the message and the code."""

    def __init__(self, message: str, code: int = TritonError.INTERNAL) -> None:
        super().__init__(message)
        self.code = code

    def response(self) -> InferenceResponse:
        return InferenceResponse(error=TritonError(str(self), self.code))


def refusal(message: str) -> RunError:
    """For a request that is itself at fault."""
    return RunError(message, TritonError.INVALID_ARG)


def configured_shape(tensor: Config, config: Config) -> list[int]:
    """The shape that the model sees: after `reshape`, and with the batch axis."""
    dims = tensor["reshape"]["shape"] if "reshape" in tensor else tensor["dims"]
    return [-1, *dims] if config["max_batch_size"] > 0 else list(dims)


def reshaped(array: AnyArray, shape: Sequence[int]) -> AnyArray:
    if array.shape == shape:
        return array
    return array.view(shape) if isinstance(array, DeviceArray) else array.reshape(shape)


def join(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Along the first axis. Only a single part is not copied."""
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
