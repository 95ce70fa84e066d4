"""Draws an InferenceGraph. As when it is compiled, a node is inlined wherever a step names it.

The ways that a failure takes are left out.
"""

from __future__ import annotations

from msgspec.structs import replace

from pyruntime.graphs import diagram
from pyruntime.graphs.diagram import INPUT, Diagram, Edge
from pyruntime.graphs.remote.address import parse_url
from pyruntime.graphs.steps import Models, config_of
from pyruntime.integrations.kserve.spec import ROOT, Node, RouterType, Spec, Step

_Ways = list[Edge]  # whose target is not yet known; a request takes one of them

_OTHERWISE = "otherwise"


def draw(name: str, spec: Spec, models: Models) -> Diagram:
    drawer = _Drawer(name, spec, models)
    reply = drawer.node(spec.nodes[ROOT], [_way(INPUT)])
    drawer.add(diagram.Node("output", "output", join="any"), reply)
    return drawer.drawing


class _Drawer:
    def __init__(self, name: str, spec: Spec, models: Models) -> None:
        self.drawing = diagram.begin(name, "InferenceGraph")
        self._spec = spec
        self._models = models

    def node(self, node: Node, request: _Ways) -> _Ways:
        return {
            RouterType.SEQUENCE: self._sequence,
            RouterType.SPLITTER: self._splitter,
            RouterType.ENSEMBLE: self._ensemble,
            RouterType.SWITCH: self._switch,
        }[node.router_type](node, request)

    def add(self, node: diagram.Node, ways: _Ways) -> int:
        target = self.drawing.add(node)
        self.drawing.edges.extend(replace(way, target=target) for way in ways)
        return target

    def _sequence(self, node: Node, request: _Ways) -> _Ways:
        if not all(step.takes_response for step in node.steps[1:]):
            request = self._shared(node, request)
        exits: _Ways = []
        last = request
        for index, step in enumerate(node.steps):
            if step.condition:
                test = self._router("switch", node, last)
                exits.append(replace(test, label=_OTHERWISE))
                last = [_when(step, test)]
            if index > 0 and not step.takes_response:
                waits = (
                    replace(way, tensors=(), is_trigger=True, label=way.label or "then")
                    for way in last
                )
                last = [*(way for way in request if not way.is_trigger), *waits]
            last = self._step(node, step, last)
        return last + exits

    def _splitter(self, node: Node, request: _Ways) -> _Ways:
        split = self._router("split", node, request)
        ways = (replace(split, weight=step.weight, label=f"{step.weight}%") for step in node.steps)
        return [
            reply
            for step, way in zip(node.steps, ways, strict=True)
            for reply in self._step(node, step, [way])
        ]

    def _switch(self, node: Node, request: _Ways) -> _Ways:
        switch = self._router("switch", node, request)
        replies = [
            reply for step in node.steps for reply in self._step(node, step, [_when(step, switch)])
        ]
        unmatched = [] if self._spec.fails_unmatched else [replace(switch, label=_OTHERWISE)]
        return replies + unmatched

    def _ensemble(self, node: Node, request: _Ways) -> _Ways:
        request = self._shared(node, request)
        replies = [
            replace(reply, key=step.key)
            for step in node.steps
            for reply in self._step(node, step, request)
        ]
        keyed = (
            replace(tensor, name=f"{reply.key}.{tensor.name}")
            for reply in replies
            for tensor in reply.tensors
        )
        collect = self.add(diagram.Node("collect", node.name, group=node.name), replies)
        return [_way(collect, tuple(dict.fromkeys(keyed)))]

    def _step(self, node: Node, step: Step, request: _Ways) -> _Ways:
        if step.node:
            return self.node(self._spec.nodes[step.node], request)
        notes = {"hard": step.is_hard, "predictions as instances": step.maps_predictions}
        drawn = diagram.Node(
            "model" if step.model else "remote",
            step.label,
            model=step.model,
            url="" if step.model else str(parse_url(step.url)),
            group=node.name,
            join="any",
            is_hard=step.is_hard,
            maps_predictions=step.maps_predictions,
            note=", ".join(note for note, holds in notes.items() if holds),
        )
        config = config_of(self._models, step.model)
        taken = diagram.inputs_of(config)  # which tells what an undeclared request holds
        ways = [
            way if way.tensors or way.is_trigger else replace(way, tensors=taken) for way in request
        ]
        return [_way(self.add(drawn, ways), diagram.outputs_of(config))]

    def _shared(self, node: Node, ways: _Ways) -> _Ways:
        """One way, which can then be taken several times."""
        is_plain = len(ways) == 1 and not ways[0].label
        return ways if is_plain else [self._router("fork", node, ways)]

    def _router(self, kind: diagram.Kind, node: Node, ways: _Ways) -> Edge:
        """Adds a node that passes on what it gets, and returns a way out of it."""
        brought = {way.tensors for way in ways if not way.is_trigger}
        router = self.add(diagram.Node(kind, node.name, group=node.name, join="any"), ways)
        return _way(router, brought.pop() if len(brought) == 1 else ())


def _way(source: int, tensors: tuple[diagram.Tensor, ...] = ()) -> Edge:
    return Edge(source, -1, tensors, takes_rest=True)


def _when(step: Step, way: Edge) -> Edge:
    if step.condition is None:  # in a Switch, it matches nothing
        return replace(way, weight=0, label="never")
    return replace(way, condition=step.condition.text, label=f"if {step.condition.text}")
