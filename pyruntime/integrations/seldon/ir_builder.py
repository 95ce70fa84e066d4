"""Turns Seldon's sources, joins and triggers into the nodes and edges of the graph IR."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pyruntime.graphs import ir
from pyruntime.graphs.ir import Hold, Join, Only
from pyruntime.integrations.seldon.dataflow import Multiplicity, multiplicity_of_join
from pyruntime.integrations.seldon.pipeline import JoinSpec, Source, Stream

_UNKNOWN = -1  # an end of an edge that is not yet known


class _PendingEdge(NamedTuple):
    """An edge into a join that has not been added yet."""

    origin: Stream | int  # a stream's node may not have been added yet
    multiplicity: Multiplicity
    edge: ir.Edge = ir.Edge(_UNKNOWN, _UNKNOWN, takes_rest=True)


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
        self._edges.append((origin, ir.Edge(_UNKNOWN, target, takes_rest=True, only=only)))

    def add_join(self, join_spec: JoinSpec, node: ir.Node) -> int:
        """Adds a node that fires when `join_spec` is met, after PassNodes if one join won't do."""
        join, inner_us = join_spec.join, join_spec.window_us if join_spec.has_window else 0
        windows = {Join.INNER: inner_us, Join.OUTER: join_spec.window_us, Join.ANY: 0}
        incoming = [self._edge_from(source) for source in join_spec.sources]
        multiplicity = multiplicity_of_join(join_spec.sources, join, self._multiplicities)
        triggers = [self._edge_from(source) for source in join_spec.triggers]
        has_data_stage = bool(triggers) and join is not Join.INNER
        if has_data_stage:
            staged = self._join(ir.PassNode(label=node.label), incoming, join, windows[join])
            incoming, join = [_PendingEdge(staged, multiplicity)], Join.INNER
        # In a cycle, a trigger that overtook its round's data would join the previous round's.
        needs_trigger_stage = has_data_stage and multiplicity is Multiplicity.CYCLIC
        if triggers and (join_spec.triggers_join is not Join.INNER or needs_trigger_stage):
            kind = join_spec.triggers_join
            met = self._join(ir.PassNode(label=node.label), triggers, kind, windows[kind])
            triggers = [
                _PendingEdge(
                    met,
                    multiplicity_of_join(
                        join_spec.triggers, join_spec.triggers_join, self._multiplicities
                    ),
                )
            ]
        incoming += [
            pending._replace(edge=replace(pending.edge, is_trigger=True)) for pending in triggers
        ]
        window_us = windows[join]
        if triggers and Join.OUTER in (join_spec.join, join_spec.triggers_join):
            window_us *= 2  # the time that an outer join waits does not count against its partner
        return self._join(node, incoming, join, window_us)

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
        edge = ir.Edge(
            _UNKNOWN, _UNKNOWN, tensors, takes_rest=not source.tensors, needs_tensor=True
        )
        return _PendingEdge(source.stream, self._multiplicities[source.stream], edge)

    def _join(
        self, node: ir.Node, incoming: Sequence[_PendingEdge], join: Join, window_us: int
    ) -> int:
        waits = len(incoming) > 1 and join is not Join.ANY
        target = self.add(replace(node, join=join, window_us=window_us if waits else 0))
        holds = dict.fromkeys(Multiplicity, Hold.EACH)
        if waits:
            holds[Multiplicity.CYCLIC] = Hold.LATEST
        if join is Join.INNER and any(
            pending.multiplicity is not Multiplicity.ONCE for pending in incoming
        ):
            holds[Multiplicity.ONCE] = Hold.LASTING  # Kafka pairs a record with each in its window
        for pending in incoming:
            self._edges.append(
                (
                    pending.origin,
                    replace(pending.edge, target=target, hold=holds[pending.multiplicity]),
                )
            )
        return target
