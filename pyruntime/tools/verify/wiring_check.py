"""Checks that each tensor that a graph passed on is one that its wiring leads there."""

from __future__ import annotations

from collections.abc import Sequence

from pyruntime.common.transcript import Call, Role, Tensor

# By the name that it has on arrival, and by identity, since it may come by several ways.
_Offers = dict[tuple[str, int], Tensor]


class Handovers:
    def __init__(self, graph: Call) -> None:
        self._graph = graph
        self._offers: dict[int, _Offers] = {}

    def stray_input(self, step: Call) -> str | None:
        assert step.node is not None
        return self._stray("input", step.inputs, self._arriving([step.node]))

    def stray_output(self) -> str | None:
        nodes = self._graph.nodes
        answers = [index for index, node in enumerate(nodes) if node.role is Role.OUTPUT]
        return self._stray("output", self._graph.outputs, self._arriving(answers))

    def _arriving(self, nodes: Sequence[int]) -> _Offers:
        offers: _Offers = {}
        for edge in (edge for node in nodes for edge in self._graph.nodes[node].edges):
            if edge.source not in self._offers:
                self._offers[edge.source] = self._leaving(edge.source)
            for (name, identity), tensor in self._offers[edge.source].items():
                names = [new for old, new in edge.renames if old == name]
                offers |= {(new, identity): tensor for new in names or [name] * edge.takes_rest}
        return offers

    def _leaving(self, node: int) -> _Offers:
        role = self._graph.nodes[node].role
        made = [one for call in self._graph.calls if call.node == node for one in call.outputs]
        own = {(t.name, id(t)): t for t in (self._graph.inputs if role is Role.INPUT else made)}
        passed = self._arriving([node]) if role is Role.ROUTING else {}
        return own | passed

    def _stray(self, kind: str, tensors: Sequence[Tensor], offers: _Offers) -> str | None:
        def may_become(old: str, new: str) -> bool:
            is_free = len(tensors) == 1 or new.endswith(f".{old}")  # as in an Ensemble's reply
            return old == new or (self._graph.renames_freely and is_free)

        for tensor in tensors:
            named = (one for (name, _), one in offers.items() if may_become(name, tensor.name))
            if not any(_is_same(tensor, one) for one in named):
                return f"{kind} {tensor.name!r} is not the tensor that the wiring leads here"
        return None


def _is_same(one: Tensor, other: Tensor) -> bool:
    """The shape may differ, since a graph adds or removes a batch dimension where it must."""
    return one.datatype == other.datatype and one.data == other.data
