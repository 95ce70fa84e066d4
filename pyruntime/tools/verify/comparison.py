"""Says how a model's tensors in the graph differ from those that it gives alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import deserialize_strings
from pyruntime.common.datatypes import DTYPES
from pyruntime.common.transcript import RecordedTensor

_LONGEST_ELEMENT = 80


class Tolerance(NamedTuple):
    """For floating-point elements, as in `numpy.isclose`."""

    relative: float
    absolute: float


def first_difference(
    in_graph: Sequence[RecordedTensor], alone: Sequence[RecordedTensor], tolerance: Tolerance
) -> str | None:
    """Tensors that share a name are paired in order."""
    in_graph, alone = (sorted(each, key=lambda one: one.name) for each in (in_graph, alone))
    names, other_names = ([one.name for one in each] for each in (in_graph, alone))
    if names != other_names:
        return f"the outputs are {names} in the graph, and {other_names} alone"
    for one, other in zip(in_graph, alone, strict=True):
        if difference := _difference(one, other, tolerance):
            return f"output {one.name!r} {difference}"
    return None


def _difference(
    in_graph: RecordedTensor, alone: RecordedTensor, tolerance: Tolerance
) -> str | None:
    kind, other_kind = (f"{one.datatype} {one.shape}" for one in (in_graph, alone))
    if kind != other_kind:
        return f"is {kind} in the graph, and {other_kind} alone"
    found, expected = _flat_array(in_graph), _flat_array(alone)
    largest = ""
    if found.dtype.kind == "f":
        wide, other_wide = found.astype(np.float64), expected.astype(np.float64)
        with np.errstate(all="ignore"):
            differs = ~np.isclose(wide, other_wide, *tolerance, equal_nan=True)
            largest = f", by up to {np.abs(wide - other_wide)[differs].max(initial=0):.3g}"
    else:
        differs = found != expected
    if not differs.any():
        return None
    first = int(differs.argmax())
    where = [int(index) for index in np.unravel_index(first, in_graph.shape)]
    return (
        f"differs in {np.count_nonzero(differs)} of {differs.size} elements{largest}; "
        f"{where} is {_short(found[first])} in the graph, and {_short(expected[first])} alone"
    )


def _short(element: Any) -> str:
    text = str(element)
    return text[:_LONGEST_ELEMENT] + "..." * (len(text) > _LONGEST_ELEMENT)


def _flat_array(tensor: RecordedTensor) -> NDArray[Any]:
    if tensor.datatype == "BYTES":
        return deserialize_strings(bytes(tensor.data))
    if tensor.datatype == "BF16":
        return (np.frombuffer(tensor.data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(tensor.data, DTYPES[tensor.datatype])
