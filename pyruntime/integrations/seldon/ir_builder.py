"""Turns Seldon's sources, joins and triggers into the nodes and edges of the graph IR."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from pyruntime.graphs import ir
from pyruntime.graphs.ir import Hold, Join, Only
from pyruntime.integrations.seldon.dataflow import Multiplicity, multiplicity_of_join
from pyruntime.integrations.seldon.pipeline import JoinSpec, Source, Stream

_UNSET = -1  # an end of an edge that is not yet known


class _PendingEdge(NamedTuple):
    """An edge into a join that has not been added yet."""

    origin: Stream | int  # a stream's node may not have been added yet
    packets: Multiplicity
    edge: ir.Edge = ir.Edge(_UNSET, _UNSET, takes_rest=True)


class IrBuilder:
    def __init__(self, multiplicities: Mapping[Stream, Multiplicity]) -> None:
        self.producers: dict[Stream, int] = {}  # the node that each stream comes from
        self._multiplicities = multiplicities
        self._nodes: list[ir.Node] = [ir.InputNode()]
        self._edges: list[tuple[Stream | int, ir.Edge]] = []

    def add(self, node: ir.Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def add_after(self, origin: Stream | int, node: ir.Node, only: Only = Only.SUCCESS) -> int:
        """Adds a node that gets all that `origin` yields."""
        target = self.add(node)
        self.connect(origin, target, only)
        return target

    def connect(self, origin: Stream | int, target: int, only: Only = Only.SUCCESS) -> None:
        self._edges.append((origin, ir.Edge(_UNSET, target, takes_rest=True, only=only)))

    def add_callback(
        self, origin: Stream | int, label: str, callback: ir.Callback, only: Only = Only.SUCCESS
    ) -> int:
        return self.add_after(origin, ir.CallbackNode(label=label, callback=callback), only)

    def add_join(self, spec: JoinSpec, node: ir.Node) -> int:
        """Adds a node that fires when `spec` is met, after PassNodes if one join won't do."""
        join, inner_us = spec.join, spec.window_us if spec.has_window else 0
        windows = {Join.INNER: inner_us, Join.OUTER: spec.window_us, Join.ANY: 0}

        def stage(edges: list[_PendingEdge], join: Join) -> list[_PendingEdge]:
            """Joins the edges in a node of their own, and returns the one edge out of it."""
            target = self._join(ir.PassNode(label=node.label), edges, join, windows[join])
            return [_PendingEdge(target, multiplicity_of_join(join, (e.packets for e in edges)))]

        data = [self._edge_from(source) for source in spec.sources]
        triggers = [self._edge_from(source) for source in spec.triggers]
        is_staged_in_cycle = False
        if triggers and join is not Join.INNER:
            data, join = stage(data, join), Join.INNER
            is_staged_in_cycle = data[0].packets is Multiplicity.CYCLIC
        # In a cycle, a trigger that overtook its round's data would join the previous round's.
        if triggers and (spec.triggers_join is not Join.INNER or is_staged_in_cycle):
            triggers = stage(triggers, spec.triggers_join)
        triggers = [one._replace(edge=replace(one.edge, is_trigger=True)) for one in triggers]
        window_us = windows[join]
        if triggers and Join.OUTER in (spec.join, spec.triggers_join):
            window_us *= 2  # the time that an outer join waits does not count against its partner
        return self._join(node, data + triggers, join, window_us)

    def graph(self, max_backlog: int, max_visits: int = 0) -> ir.Graph:
        edges = (
            replace(edge, source=self.producers[origin] if isinstance(origin, Stream) else origin)
            for origin, edge in self._edges
        )
        return ir.Graph(
            "pipeline",
            tuple(self._nodes),
            tuple(edges),
            is_schemaless=True,
            reads_headers=True,
            max_visits=max_visits,
            max_backlog=max_backlog,
        )

    def _edge_from(self, source: Source) -> _PendingEdge:
        tensors = tuple((name, source.renamed(name)) for name in source.tensors or source.renames)
        edge = ir.Edge(_UNSET, _UNSET, tensors, takes_rest=not source.tensors, needs_tensor=True)
        return _PendingEdge(source.stream, self._multiplicities[source.stream], edge)

    def _join(self, node: ir.Node, edges: list[_PendingEdge], join: Join, window_us: int) -> int:
        waits = len(edges) > 1 and join is not Join.ANY
        target = self.add(replace(node, join=join, window_us=window_us if waits else 0))
        holds = dict.fromkeys(Multiplicity, Hold.EACH)
        if waits:
            holds[Multiplicity.CYCLIC] = Hold.LATEST
        if join is Join.INNER and any(one.packets is not Multiplicity.ONCE for one in edges):
            holds[Multiplicity.ONCE] = Hold.LASTING  # Kafka pairs a record with each in its window
        for one in edges:
            edge = replace(one.edge, target=target, hold=holds[one.packets])
            self._edges.append((one.origin, edge))
        return target
