"""Lays out Seldon's sources, joins and triggers as nodes and edges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pyruntime.graphs import ir
from pyruntime.graphs.ir import Hold, Join, Only
from pyruntime.integrations.seldon.flow import Pace, joined_pace
from pyruntime.integrations.seldon.pipeline import Inlet, Source, Stream

_LATER = -1  # an end of an edge that is not yet known


class _Arm(NamedTuple):
    """An edge on its way to a join."""

    origin: Stream | int  # a stream's node may not have been added yet
    pace: Pace
    edge: ir.Edge = ir.Edge(_LATER, _LATER, takes_rest=True)


class Wiring:
    def __init__(self, paces: Mapping[Stream, Pace]) -> None:
        self.yields: dict[Stream, int] = {}  # the node that each stream comes from
        self._paces = paces
        self._nodes: list[ir.Node] = [ir.Input()]
        self._edges: list[tuple[Stream | int, ir.Edge]] = []

    def add(self, node: ir.Node) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def follow(self, origin: Stream | int, node: ir.Node, only: Only = Only.SUCCESS) -> int:
        """Adds a node that gets all that `origin` yields."""
        target = self.add(node)
        self.connect(origin, target, only)
        return target

    def connect(self, origin: Stream | int, target: int, only: Only = Only.SUCCESS) -> None:
        self._edges.append((origin, ir.Edge(_LATER, target, takes_rest=True, only=only)))

    def receive(self, inlet: Inlet, node: ir.Node) -> int:
        """Adds a node that fires on what `inlet` waits for. If it can, it joins by itself."""
        join, inner_us = inlet.join, inlet.window_us if inlet.is_window_given else 0
        windows = {Join.INNER: inner_us, Join.OUTER: inlet.window_us, Join.ANY: 0}
        arms = [self._arm(source) for source in inlet.sources]
        pace = joined_pace(inlet.sources, join, self._paces)
        triggers = [self._arm(source) for source in inlet.triggers]
        is_staged = bool(triggers) and join is not Join.INNER
        if is_staged:
            staged = self._join(ir.Pass(label=node.label), arms, join, windows[join])
            arms, join = [_Arm(staged, pace)], Join.INNER
        # In a cycle, a trigger that overtook its round's data would meet the round before's.
        keeps_behind = is_staged and pace is Pace.ROUNDS
        if triggers and (inlet.triggers_join is not Join.INNER or keeps_behind):
            kind = inlet.triggers_join
            met = self._join(ir.Pass(label=node.label), triggers, kind, windows[kind])
            triggers = [_Arm(met, joined_pace(inlet.triggers, inlet.triggers_join, self._paces))]
        arms += [arm._replace(edge=replace(arm.edge, is_trigger=True)) for arm in triggers]
        window_us = windows[join]
        if triggers and Join.OUTER in (inlet.join, inlet.triggers_join):
            window_us *= 2  # the time that an outer join waits does not count against its partner
        return self._join(node, arms, join, window_us)

    def graph(self, max_backlog: int, max_visits: int = 0) -> ir.Graph:
        edges = (
            replace(edge, source=self.yields[origin] if isinstance(origin, Stream) else origin)
            for origin, edge in self._edges
        )
        return ir.Graph(
            "pipeline",
            tuple(self._nodes),
            tuple(edges),
            is_open=True,
            reads_headers=True,
            max_visits=max_visits,
            max_backlog=max_backlog,
        )

    def _arm(self, source: Source) -> _Arm:
        tensors = tuple((name, source.renamed(name)) for name in source.tensors or source.renames)
        edge = ir.Edge(_LATER, _LATER, tensors, takes_rest=not source.tensors, needs_tensor=True)
        return _Arm(source.stream, self._paces[source.stream], edge)

    def _join(self, node: ir.Node, arms: Sequence[_Arm], join: Join, window_us: int) -> int:
        waits = len(arms) > 1 and join is not Join.ANY
        target = self.add(replace(node, join=join, window_us=window_us if waits else 0))
        holds = dict.fromkeys(Pace, Hold.EACH)
        if waits:
            holds[Pace.ROUNDS] = Hold.LATEST
        if join is Join.INNER and any(arm.pace is not Pace.ONCE for arm in arms):
            holds[Pace.ONCE] = Hold.LASTING  # Kafka pairs a record with each in its window
        for arm in arms:
            self._edges.append((arm.origin, replace(arm.edge, target=target, hold=holds[arm.pace])))
        return target
