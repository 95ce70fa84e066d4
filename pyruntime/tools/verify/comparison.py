"""Says how a model's tensors in the graph differ from those that it gives alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pyruntime.common.transcript import Tensor
from pyruntime.tools.verify.arrays import elements_of

_LONGEST_ELEMENT = 80


class Tolerance(NamedTuple):
    """For floating-point elements, as in `numpy.isclose`."""

    relative: float
    absolute: float


def first_difference(
    in_graph: Sequence[Tensor], alone: Sequence[Tensor], tolerance: Tolerance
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


def _difference(in_graph: Tensor, alone: Tensor, tolerance: Tolerance) -> str | None:
    kind, other_kind = (f"{one.datatype} {one.shape}" for one in (in_graph, alone))
    if kind != other_kind:
        return f"is {kind} in the graph, and {other_kind} alone"
    found, expected = elements_of(in_graph), elements_of(alone)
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
    place = [int(index) for index in np.unravel_index(first, in_graph.shape)]
    return (
        f"differs in {np.count_nonzero(differs)} of {differs.size} elements{largest}; "
        f"{place} is {_shown(found[first])} in the graph, and {_shown(expected[first])} alone"
    )


def _shown(element: Any) -> str:
    text = str(element)
    return text[:_LONGEST_ELEMENT] + "..." * (len(text) > _LONGEST_ELEMENT)
