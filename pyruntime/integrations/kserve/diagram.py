"""Draws an InferenceGraph. As when it is compiled, a node is inlined wherever a step names it.

The paths that a failure takes are left out.
"""

from msgspec.structs import replace

from pyruntime.graphs import diagram
from pyruntime.graphs.diagram import INPUT, Diagram, Edge
from pyruntime.graphs.remote.address import parse_url
from pyruntime.graphs.steps import Models, config_of
from pyruntime.integrations.kserve.graph_spec import ROOT, RouterNode, RouterType, Spec, Step

_Branches = list[Edge]  # whose target is not yet known; a request takes one of them

_OTHERWISE = "otherwise"


def draw(name: str, spec: Spec, models: Models) -> Diagram:
    drawer = _Drawer(name, spec, models)
    reply = drawer.node(spec.nodes[ROOT], [_edge_from(INPUT)])
    drawer.add(diagram.Node("output", "output", join="any"), reply)
    return drawer.drawing


class _Drawer:
    def __init__(self, name: str, spec: Spec, models: Models) -> None:
        self.drawing = diagram.begin(name, "InferenceGraph")
        self._spec = spec
        self._models = models

    def node(self, node: RouterNode, request: _Branches) -> _Branches:
        return {
            RouterType.SEQUENCE: self._sequence,
            RouterType.SPLITTER: self._splitter,
            RouterType.ENSEMBLE: self._ensemble,
            RouterType.SWITCH: self._switch,
        }[node.router_type](node, request)

    def add(self, node: diagram.Node, branches: _Branches) -> int:
        target = self.drawing.add(node)
        self.drawing.edges.extend(replace(branch, target=target) for branch in branches)
        return target

    def _sequence(self, node: RouterNode, request: _Branches) -> _Branches:
        if not all(step.takes_response for step in node.steps[1:]):
            request = self._forked(node, request)
        exits: _Branches = []
        last = request
        for index, step in enumerate(node.steps):
            if step.condition:
                test = self._add_routing_node("switch", node, last)
                exits.append(replace(test, label=_OTHERWISE))
                last = [_when(step, test)]
            if index > 0 and not step.takes_response:
                waits = (
                    replace(branch, tensors=(), is_trigger=True, label=branch.label or "then")
                    for branch in last
                )
                last = [*(branch for branch in request if not branch.is_trigger), *waits]
            last = self._step(step, last)
        return last + exits

    def _splitter(self, node: RouterNode, request: _Branches) -> _Branches:
        split = self._add_routing_node("split", node, request)
        replies = []
        for step in node.steps:
            branch = replace(split, weight=step.weight, label=f"{step.weight}%")
            replies += self._step(step, [branch])
        return replies

    def _switch(self, node: RouterNode, request: _Branches) -> _Branches:
        switch = self._add_routing_node("switch", node, request)
        replies = [out for step in node.steps for out in self._step(step, [_when(step, switch)])]
        unmatched = [] if self._spec.fails_unmatched else [replace(switch, label=_OTHERWISE)]
        return replies + unmatched

    def _ensemble(self, node: RouterNode, request: _Branches) -> _Branches:
        request = self._forked(node, request)
        replies = [
            replace(reply, key=step.key)
            for step in node.steps
            for reply in self._step(step, request)
        ]
        keyed = (
            replace(tensor, name=f"{reply.key}.{tensor.name}")
            for reply in replies
            for tensor in reply.tensors
        )
        collect = self.add(diagram.Node("collect", node.name, group=node.name), replies)
        return [_edge_from(collect, tuple(dict.fromkeys(keyed)))]

    def _step(self, step: Step, request: _Branches) -> _Branches:
        if step.node:
            return self.node(self._spec.nodes[step.node], request)
        notes = {"hard": step.is_hard, "predictions as instances": step.maps_predictions}
        drawn = diagram.Node(
            "model" if step.model else "remote",
            step.label,
            model=step.model,
            url="" if step.model else str(parse_url(step.url)),
            group=step.parent,
            join="any",
            is_hard=step.is_hard,
            maps_predictions=step.maps_predictions,
            note=diagram.note_of(notes),
        )
        config = config_of(self._models, step.model)
        taken = diagram.inputs_of(config)  # which tells what an undeclared request holds
        branches = [
            branch if branch.tensors or branch.is_trigger else replace(branch, tensors=taken)
            for branch in request
        ]
        return [_edge_from(self.add(drawn, branches), diagram.outputs_of(config))]

    def _forked(self, node: RouterNode, branches: _Branches) -> _Branches:
        """Merges the branches into one, from which several edges can then start."""
        is_plain = len(branches) == 1 and not branches[0].label
        return branches if is_plain else [self._add_routing_node("fork", node, branches)]

    def _add_routing_node(self, kind: diagram.Kind, node: RouterNode, branches: _Branches) -> Edge:
        """Adds a node that passes on what it gets, and returns an edge out of it."""
        given = {branch.tensors for branch in branches if not branch.is_trigger}
        index = self.add(diagram.Node(kind, node.name, group=node.name, join="any"), branches)
        return _edge_from(index, given.pop() if len(given) == 1 else ())


def _edge_from(source: int, tensors: tuple[diagram.Tensor, ...] = ()) -> Edge:
    return Edge(source, -1, tensors, takes_rest=True)


def _when(step: Step, branch: Edge) -> Edge:
    if step.condition is None:  # in a Switch, it matches nothing
        return replace(branch, weight=0, label="never")
    return replace(branch, condition=step.condition.text, label=f"if {step.condition.text}")
