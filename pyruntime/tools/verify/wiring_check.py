"""Checks that each tensor that a graph passed on is one that its wiring leads there."""

from __future__ import annotations

from collections.abc import Sequence

from pyruntime.common.transcript import RecordedCall, RecordedTensor, Role

# The tensors that could reach a node, by name on arrival and by identity: one may take two paths.
_Candidates = dict[tuple[str, int], RecordedTensor]


class WiringCheck:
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
            if not any(_is_same(tensor, one) for one in named):
                return f"{kind} {tensor.name!r} is not the tensor that the wiring leads here"
        return None


def _is_same(one: RecordedTensor, other: RecordedTensor) -> bool:
    """The shape may differ, since a graph adds or removes a batch dimension where it must."""
    return one.datatype == other.datatype and one.data == other.data
