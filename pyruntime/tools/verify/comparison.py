"""Compares tensors: a model's in the graph with its own alone, and a step's with its sources'."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyruntime._worker import deserialize_strings
from pyruntime.common.datatypes import DTYPES
from pyruntime.common.transcript import RecordedCall, RecordedTensor, Role

_LONGEST_ELEMENT = 80

# The tensors that could reach a node, by name on arrival and by identity: one may take two paths.
_Candidates = dict[tuple[str, int], RecordedTensor]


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


class WiringCheck:
    """Checks that each tensor that a graph passed on is one that its wiring leads there."""

    def __init__(self, graph: RecordedCall) -> None:
        self._graph = graph
        self._by_source: dict[int, _Candidates] = {}

    def miswired_input(self, step: RecordedCall) -> str | None:
        assert step.node is not None
        return self._miswired("input", step.inputs, self._arriving([step.node]))

    def miswired_output(self) -> str | None:
        nodes = self._graph.nodes
        answers = [index for index, node in enumerate(nodes) if node.role is Role.OUTPUT]
        return self._miswired("output", self._graph.outputs, self._arriving(answers))

    def _arriving(self, nodes: Sequence[int]) -> _Candidates:
        candidates: _Candidates = {}
        for edge in (edge for node in nodes for edge in self._graph.nodes[node].edges):
            if edge.source not in self._by_source:
                self._by_source[edge.source] = self._leaving(edge.source)
            for (name, identity), tensor in self._by_source[edge.source].items():
                names = [new for old, new in edge.renames if old == name]
                candidates |= {(new, identity): tensor for new in names or [name] * edge.takes_rest}
        return candidates

    def _leaving(self, node: int) -> _Candidates:
        role = self._graph.nodes[node].role
        made = [one for call in self._graph.calls if call.node == node for one in call.outputs]
        own = {(t.name, id(t)): t for t in (self._graph.inputs if role is Role.INPUT else made)}
        passed = self._arriving([node]) if role is Role.ROUTING else {}
        return own | passed

    def _miswired(
        self, kind: str, tensors: Sequence[RecordedTensor], candidates: _Candidates
    ) -> str | None:
        def may_become(old: str, new: str) -> bool:
            is_free = len(tensors) == 1 or new.endswith(f".{old}")  # as in an Ensemble's reply
            return old == new or (self._graph.renames_freely and is_free)

        for tensor in tensors:
            named = (one for (name, _), one in candidates.items() if may_become(name, tensor.name))
            # The shape may differ, since a graph adds or removes a batch dimension where it must.
            if not any(
                one.datatype == tensor.datatype and one.data == tensor.data for one in named
            ):
                return f"{kind} {tensor.name!r} is not the tensor that the wiring leads here"
        return None
