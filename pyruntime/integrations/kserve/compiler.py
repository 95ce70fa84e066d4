"""Compiles an InferenceGraph to the graph IR. A router node is inlined wherever a step names it.

Each node of the IR fires at most once for a request. Between local steps every callback is skipped
for a packet of plain tensors, so no Python runs for those.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pyruntime.graphs import ir
from pyruntime.graphs.ir import Join, Only, When
from pyruntime.graphs.steps import Models, config_of
from pyruntime.integrations.kserve import PLATFORM, bodies, callbacks, headers
from pyruntime.integrations.kserve.callbacks import FAULT, NEXT, SKIP
from pyruntime.integrations.kserve.graph_spec import ROOT, RouterNode, RouterType, Spec, Step

_TIMED_OUT = 1  # a port of a CallNode
_PIPELINE = "seldon_pipeline"  # its platform


class _Branch(NamedTuple):
    """An output port of a node, and which of its packets are meant."""

    node: int
    port: int = NEXT
    only: Only = Only.EITHER

    def at(self, port: int, only: Only = Only.EITHER) -> _Branch:
        return _Branch(self.node, port, only)

    def edge_to(self, target: int, is_trigger: bool = False) -> ir.Edge:
        edge = ir.Edge(self.node, target, port=self.port, only=self.only)
        return replace(edge, takes_rest=not is_trigger, is_trigger=is_trigger)


_Branches = list[_Branch]  # a packet takes at most one of them


class Compiler:
    def __init__(self, spec: Spec, models: Models) -> None:
        self._spec = spec
        self._models = models
        self._nodes: list[ir.Node] = [ir.InputNode()]
        self._edges: list[ir.Edge] = []
        self._faults: _Branches = []

    def graph(self) -> ir.Graph:
        reply = self._node(self._spec.nodes[ROOT], [_Branch(0)], "")
        answer = self._callback(callbacks.answer_with_tensors, reply, When.FOR_TENSOR_CALLER)
        self._add(ir.OutputNode(join=Join.ANY), [answer, *self._faults])
        return ir.Graph(
            "InferenceGraph",
            tuple(self._nodes),
            tuple(self._edges),
            is_schemaless=True,
            takes_packets=True,
            reads_headers=bool(headers.patterns()),
            admits_header=headers.is_propagated,
        )

    def _node(self, node: RouterNode, request: _Branches, prefix: str | None) -> _Branches:
        """`prefix` is the `output_prefix` of a step that gives the node's reply."""
        return {
            RouterType.SEQUENCE: self._sequence,
            RouterType.SPLITTER: self._splitter,
            RouterType.ENSEMBLE: self._ensemble,
            RouterType.SWITCH: self._switch,
        }[node.router_type](node, request, prefix)

    def _sequence(self, node: RouterNode, request: _Branches, prefix: str | None) -> _Branches:
        exits: _Branches = []
        last = request
        for index, step in enumerate(node.steps):
            if step.condition and index == 0:
                last = [self._fallible(callbacks.invalid_response, last)]
            elif step.condition:
                test = partial(callbacks.check_condition, step.where, step.condition)
                tested = self._fallible(test, last)
                exits.append(tested.at(SKIP))
                last = [tested]
            if index > 0 and not step.takes_response:
                request = [self._merged(request)]
                last = [self._after(self._merged(last), request[0])]
            if step.maps_predictions:
                last = [self._callback(callbacks.map_predictions, last, When.UNLESS_PLAIN)]
            is_last = step is node.steps[-1]
            last = self._step(step, last, prefix if is_last else None)
            if step.is_hard and not is_last:
                exits += _only(Only.FAILURE, last)
                last = _only(Only.SUCCESS, last)
        return exits + last

    def _splitter(self, node: RouterNode, request: _Branches, prefix: str | None) -> _Branches:
        weights = tuple(step.weight for step in node.steps)
        split = self._add(ir.SplitNode(weights=weights, label=node.name, join=Join.ANY), request)
        ports = enumerate(node.steps)
        return [out for port, step in ports for out in self._step(step, [split.at(port)], prefix)]

    def _switch(self, node: RouterNode, request: _Branches, prefix: str | None) -> _Branches:
        fails = self._spec.fails_unmatched
        status = (404 if node.name == ROOT else 500) if fails else None
        conditions = [step.condition for step in node.steps]
        choose = partial(callbacks.switch, f"node {node.name!r}", conditions, status)
        switch = self._fallible(choose, request)
        replies = []
        for port, step in enumerate(node.steps, SKIP + 1):
            replies += self._step(step, [switch.at(port)], prefix)
        return replies if fails else [*replies, switch.at(SKIP)]

    def _ensemble(self, node: RouterNode, request: _Branches, prefix: str | None) -> _Branches:
        request = [self._merged(request)]
        replies = []
        for step in node.steps:
            reply = self._step(step, request, _output_prefix(prefix, node, step))
            # A model's success is tensors, but it may pass on another step's failure.
            is_model = bool(step.model) and config_of(self._models, step.model).platform != PLATFORM
            unchecked = _only(Only.SUCCESS, reply) if is_model else []
            to_check = _only(Only.FAILURE, reply) if is_model else reply
            check = partial(callbacks.require_object, step.where)
            checked = self._fallible(check, to_check, When.UNLESS_PLAIN)
            replies.append(self._merged([*unchecked, checked]))
        keys = tuple(step.key for step in node.steps)
        hard = tuple(step.is_hard for step in node.steps)
        return [self._add(ir.CollectNode(keys=keys, hard=hard, label=node.name), replies)]

    def _step(self, step: Step, request: _Branches, prefix: str | None) -> _Branches:
        metric = step.parent, step.label
        if step.node:
            reply = self._node(self._spec.nodes[step.node], request, prefix)
            return [self._add(ir.PassNode(join=Join.ANY, metric=metric), reply)]
        if step.model:
            return self._local_step(step, request, prefix)
        from pyruntime.integrations.kserve.remote_step import RemoteStep

        callback = RemoteStep(step, self._spec.timeouts.service_client)
        remote = ir.CallbackNode(
            callback=callback, label=step.label, join=Join.ANY, metric=metric, output_prefix=prefix
        )
        called = self._add(replace(remote, is_timed=True), request)
        self._faults.append(called.at(FAULT))
        return [called]

    def _local_step(self, step: Step, request: _Branches, prefix: str | None) -> _Branches:
        config = config_of(self._models, step.model)
        refused: _Branches = []
        if config.platform != PLATFORM:
            prepare = partial(callbacks.prepare_inputs, step.where, bodies.ModelInputs(config))
            prepared = self._callback(prepare, request, When.UNLESS_PLAIN)
            request, refused = [prepared], [prepared.at(SKIP, Only.FAILURE)]
        if config.platform == _PIPELINE and len(config.input) == 1:
            rename = partial(callbacks.name_sole_tensor, config.input[0].name)
            request = [self._callback(rename, request, When.ALWAYS)]
        timeout_s = self._spec.timeouts.service_client or 0
        call = ir.CallNode(
            label=step.label,
            join=Join.ANY,
            metric=(step.parent, step.label),
            output_prefix=prefix,
            model=step.model,
            on_error=ir.OnError.YIELD,
            matches_inputs=config.platform != PLATFORM,
            timeout_us=timeout_s * 1_000_000,
        )
        called = self._add(call, request)
        if timeout_s:
            timed_out = partial(callbacks.timed_out, step.where, timeout_s)
            self._fallible(timed_out, [called.at(_TIMED_OUT)])
        return [called, *refused]

    def _fallible(
        self, callback: ir.Callback, branches: _Branches, when: When = When.ALWAYS
    ) -> _Branch:
        """Adds a callback that may end the request with a fault."""
        added = self._callback(callback, branches, when)
        self._faults.append(added.at(FAULT))
        return added

    def _callback(self, callback: ir.Callback, branches: _Branches, when: When) -> _Branch:
        node = ir.CallbackNode(callback=callback, when=when, label="routing", join=Join.ANY)
        return self._add(node, branches)

    def _merged(self, many: _Branches) -> _Branch:
        return many[0] if len(many) == 1 else self._add(ir.PassNode(join=Join.ANY), many)

    def _after(self, trigger: _Branch, branch: _Branch) -> _Branch:
        """Holds `branch`'s packet back until `trigger` has one too."""
        gate = self._add(ir.PassNode(), [branch])
        self._edges.append(trigger.edge_to(gate.node, is_trigger=True))
        return gate

    def _add(self, node: ir.Node, branches: _Branches) -> _Branch:
        """Returns the new node's first port."""
        index = len(self._nodes)
        self._nodes.append(node)
        self._edges += (branch.edge_to(index) for branch in branches)
        return _Branch(index)


def _only(only: Only, branches: _Branches) -> _Branches:
    return [branch._replace(only=only) for branch in branches if branch.only in (only, Only.EITHER)]


def _output_prefix(prefix: str | None, ensemble: RouterNode, step: Step) -> str | None:
    """It is None too if the names of another step's outputs would begin with it."""
    own = f"{step.key}."
    if prefix is None or any(other.key.startswith(own) for other in ensemble.steps):
        return None
    return prefix + own
