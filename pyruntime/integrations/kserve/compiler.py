"""Compiles an InferenceGraph to the graph form. A node is inlined wherever a step names it.

Each node of the form fires at most once for a request. Tensors that go through local steps meet
only hosts that let plain packets by, so no Python runs for them.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.ir import Join, Only, When
from pyruntime.integrations.kserve import callbacks, headers, v1
from pyruntime.integrations.kserve.callbacks import ASIDE, FAULT, ONWARD
from pyruntime.integrations.kserve.spec import PLATFORM, ROOT, Node, RouterType, Spec, Step

_TIMED_OUT = 1  # a port of a Call
_PIPELINE = "seldon_pipeline"  # its platform


class _Way(NamedTuple):
    """Where a packet may come from."""

    node: int
    port: int = ONWARD
    only: Only = Only.EITHER


_Ways = list[_Way]  # a packet comes by at most one of them


def compile_graph(spec: Spec, models: Mapping[str, ModelConfig]) -> ir.Graph:
    return _Compiler(spec, models).graph()


class _Compiler:
    def __init__(self, spec: Spec, models: Mapping[str, ModelConfig]) -> None:
        self._spec = spec
        self._models = models
        self._nodes: list[ir.Node] = [ir.Input()]
        self._edges: list[ir.Edge] = []
        self._faults: _Ways = []

    def graph(self) -> ir.Graph:
        reply = self._node(self._spec.nodes[ROOT], [_Way(0)], "")
        answer = self._host(callbacks.answer_with_tensors, reply, When.FOR_TENSOR_CALLER)
        self._add(ir.Output(join=Join.ANY), [_Way(answer), *self._faults])
        return ir.Graph(
            "InferenceGraph",
            tuple(self._nodes),
            tuple(self._edges),
            is_open=True,
            takes_packets=True,
            reads_headers=bool(headers.patterns()),
            admits_header=headers.is_propagated,
        )

    def _node(self, node: Node, request: _Ways, prefix: str | None) -> _Ways:
        """`prefix` is the `output_prefix` of a step that gives the node's reply."""
        return {
            RouterType.SEQUENCE: self._sequence,
            RouterType.SPLITTER: self._splitter,
            RouterType.ENSEMBLE: self._ensemble,
            RouterType.SWITCH: self._switch,
        }[node.router_type](node, request, prefix)

    def _sequence(self, node: Node, request: _Ways, prefix: str | None) -> _Ways:
        exits: _Ways = []
        last = request
        for index, step in enumerate(node.steps):
            if step.condition and index == 0:
                last = [_Way(self._faulting(callbacks.no_reply_to_test, last))]
            elif step.condition:
                test = partial(callbacks.test_reply, _where(node, step), step.condition)
                tested = self._faulting(test, last)
                exits.append(_Way(tested, ASIDE))
                last = [_Way(tested)]
            if index > 0 and not step.takes_response:
                request = [self._merged(request)]
                last = [self._after(self._merged(last), request[0])]
            if step.maps_predictions:
                last = [_Way(self._host(callbacks.map_predictions, last, When.UNLESS_PLAIN))]
            is_last = step is node.steps[-1]
            last = self._step(node, step, last, prefix if is_last else None)
            if step.is_hard and not is_last:
                exits += _only(Only.FAILURE, last)
                last = _only(Only.SUCCESS, last)
        return exits + last

    def _splitter(self, node: Node, request: _Ways, prefix: str | None) -> _Ways:
        weights = tuple(step.weight for step in node.steps)
        split = self._add(ir.Split(weights=weights, label=node.name, join=Join.ANY), request)
        return self._branches(node, split, 0, prefix)

    def _switch(self, node: Node, request: _Ways, prefix: str | None) -> _Ways:
        fails = self._spec.fails_unmatched
        status = (404 if node.name == ROOT else 500) if fails else None
        conditions = [step.condition for step in node.steps]
        choose = partial(callbacks.switch, f"node {node.name!r}", conditions, status)
        switch = self._faulting(choose, request)
        unmatched = [] if fails else [_Way(switch, ASIDE)]
        return self._branches(node, switch, ASIDE + 1, prefix) + unmatched

    def _branches(self, node: Node, fork: int, first_port: int, prefix: str | None) -> _Ways:
        return [
            way
            for port, step in enumerate(node.steps, first_port)
            for way in self._step(node, step, [_Way(fork, port)], prefix)
        ]

    def _ensemble(self, node: Node, request: _Ways, prefix: str | None) -> _Ways:
        request = [self._merged(request)]
        replies = []
        for step in node.steps:
            reply = self._step(node, step, request, _keyed(prefix, node, step))
            # A model's success is tensors, but it may pass on another step's failure.
            is_model = bool(step.model) and self._models[step.model].platform != PLATFORM
            sound = _only(Only.SUCCESS, reply) if is_model else []
            doubtful = _only(Only.FAILURE, reply) if is_model else reply
            check = partial(callbacks.require_object, _where(node, step))
            checked = self._faulting(check, doubtful, When.UNLESS_PLAIN)
            replies.append(self._merged([*sound, _Way(checked)]))
        keys = tuple(step.key for step in node.steps)
        hard = tuple(step.is_hard for step in node.steps)
        return [_Way(self._add(ir.Collect(keys=keys, hard=hard, label=node.name), replies))]

    def _step(self, node: Node, step: Step, request: _Ways, prefix: str | None) -> _Ways:
        metric = node.name, step.label
        if step.node:
            reply = self._node(self._spec.nodes[step.node], request, prefix)
            return [_Way(self._add(ir.Pass(join=Join.ANY, metric=metric), reply))]
        if step.model:
            return self._local_step(node, step, request, prefix)
        from pyruntime.integrations.kserve.remote_step import RemoteStep

        timeout_s = self._spec.timeouts.service_client
        callback = RemoteStep(_where(node, step), step.label, step.url, timeout_s)
        host = self._add(
            ir.Host(
                callback=callback,
                label=step.label,
                join=Join.ANY,
                metric=metric,
                output_prefix=prefix,
            ),
            request,
        )
        self._faults.append(_Way(host, FAULT))
        return [_Way(host)]

    def _local_step(self, node: Node, step: Step, request: _Ways, prefix: str | None) -> _Ways:
        config, where = self._models[step.model], _where(node, step)
        refused: _Ways = []
        if config.platform != PLATFORM:
            prepare = partial(callbacks.prepare_inputs, where, v1.Inputs(config))
            host = self._host(prepare, request, When.UNLESS_PLAIN)
            request, refused = [_Way(host)], [_Way(host, ASIDE, Only.FAILURE)]
        if config.platform == _PIPELINE and len(config.input) == 1:
            rename = partial(callbacks.name_sole_tensor, config.input[0].name)
            request = [_Way(self._host(rename, request, When.ALWAYS))]
        timeout_s = self._spec.timeouts.service_client or 0
        call = ir.Call(
            label=step.label,
            join=Join.ANY,
            metric=(node.name, step.label),
            output_prefix=prefix,
            model=step.model,
            on_error=ir.OnError.YIELD,
            matches_inputs=config.platform != PLATFORM,
            timeout_us=timeout_s * 1_000_000,
        )
        index = self._add(call, request)
        if timeout_s:
            self._faulting(
                partial(callbacks.timed_out, where, timeout_s), [_Way(index, _TIMED_OUT)]
            )
        return [_Way(index), *refused]

    def _faulting(self, callback: ir.Callback, ways: _Ways, when: When = When.ALWAYS) -> int:
        host = self._host(callback, ways, when)
        self._faults.append(_Way(host, FAULT))
        return host

    def _host(self, callback: ir.Callback, ways: _Ways, when: When) -> int:
        return self._add(
            ir.Host(callback=callback, when=when, label="routing", join=Join.ANY), ways
        )

    def _merged(self, ways: _Ways) -> _Way:
        return ways[0] if len(ways) == 1 else _Way(self._add(ir.Pass(join=Join.ANY), ways))

    def _after(self, trigger: _Way, way: _Way) -> _Way:
        """What came by `way`, once something has come by `trigger`."""
        gate = self._add(ir.Pass(), [way])
        edge = ir.Edge(trigger.node, gate, port=trigger.port, only=trigger.only, is_trigger=True)
        self._edges.append(edge)
        return _Way(gate)

    def _add(self, node: ir.Node, ways: _Ways) -> int:
        index = len(self._nodes)
        self._nodes.append(node)
        self._edges += (
            ir.Edge(way.node, index, takes_rest=True, port=way.port, only=way.only) for way in ways
        )
        return index


def _only(only: Only, ways: _Ways) -> _Ways:
    return [way._replace(only=only) for way in ways if way.only in (only, Only.EITHER)]


def _keyed(prefix: str | None, ensemble: Node, step: Step) -> str | None:
    """None too if the names of another step's outputs would begin with it."""
    own = f"{step.key}."
    if prefix is None or any(other.key.startswith(own) for other in ensemble.steps):
        return None
    return prefix + own


def _where(node: Node, step: Step) -> str:
    return f"node {node.name!r}, step {step.label!r}"
