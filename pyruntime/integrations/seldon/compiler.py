"""Compiles a Pipeline to the graph IR. Python runs only for side steps, listeners and Kafka.

A listener is a pipeline that others feed, through its `spec.input`. Each listener has a feeder: a
graph with no name and no caller, which joins what the others send to its entries, calls the
listener, and keeps the result. A tap is a callback in one of the others that sends a stream's
packets to the feeders. So a pipeline is compiled again whenever its listeners change.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from pyruntime._core import Code, GraphScheduler, Packet
from pyruntime.graphs import ir
from pyruntime.graphs.definition import Feeders
from pyruntime.graphs.ir import Hold, Join, OnError, Only
from pyruntime.integrations.seldon.pipeline import JoinSpec, Multiplicity, Pipeline, Source, Stream
from pyruntime.integrations.seldon.results import Settings, Topics

log = logging.getLogger("pyruntime")

_OUTPUT = "output"

_FeederEntry = tuple[GraphScheduler, int]  # a feeder, and its node

_UNSET = -1  # an end of an edge that is not yet known


def compile_pipeline(
    pipeline: Pipeline, listeners: Sequence[Pipeline], feeders: Feeders | None, settings: Settings
) -> ir.Graph:
    builder = _IrBuilder(pipeline.multiplicities())
    builder.producers[pipeline.inputs()] = 0
    taps = _taps(pipeline, listeners, feeders, settings) if feeders else {}
    inner = (source.stream for spec in pipeline.join_specs.values() for source in spec.references)
    read_streams = {*inner, *taps}

    def add_joined(spec: JoinSpec, stream: Stream, node: ir.Node) -> int:
        """Adds a node that gets `stream`, a join's result. A PassNode shares it with others."""
        if stream not in read_streams:
            return builder.add_join(spec, node)
        builder.producers[stream] = builder.add_join(spec, ir.PassNode(label=node.label))
        return builder.add_after(stream, node)

    step_topics = settings.topics if settings.has_remote_steps else None
    for step in pipeline.steps:
        call = _call(pipeline, step.name, step_topics)
        call = replace(call, batch_rows=step.batch_rows, batch_window_us=step.batch_window_us)
        index = add_joined(step.join_spec, pipeline.inputs(step.name), call)
        builder.producers[pipeline.outputs(step.name)] = index

    # The caller gets the result or any step's failure, whichever comes first.
    answer = ir.OutputNode(label=_OUTPUT)
    if pipeline.output is None:
        error = builder.add_callback(pipeline.inputs(), _OUTPUT, partial(_no_output, pipeline.name))
        builder.add_after(error, answer, Only.EITHER)
    else:
        add_joined(pipeline.output, pipeline.outputs(), answer)
    failure = builder.add(ir.OutputNode(label=_OUTPUT, join=Join.ANY))
    for step in pipeline.steps:
        builder.connect(pipeline.outputs(step.name), failure, Only.FAILURE)

    for name in pipeline.side_steps():
        if settings.results:
            keep = partial(settings.results.keep, pipeline.name, name)
            builder.add_callback(pipeline.outputs(name), name, keep, Only.EITHER)
        if settings.topics and not step_topics:
            publish = partial(settings.topics.publish_step, pipeline.name, name)
            builder.add_callback(pipeline.outputs(name), name, publish, Only.EITHER)
    for stream, entries in taps.items():
        builder.add_callback(stream, stream.owner, partial(_feed, entries))
    fed = dict.fromkeys(feeder for entries in taps.values() for feeder, _ in entries)
    graph = builder.graph(settings.max_backlog)
    return replace(graph, max_visits=pipeline.max_visits, feeds=tuple(fed))


def _call(pipeline: Pipeline, step: str, step_topics: Topics | None) -> ir.Node:
    """The node that yields the model's response, or its failure as `STEP : MESSAGE`."""
    metric = "", step
    if step_topics:
        is_side_step = step in pipeline.side_steps()
        callback = partial(step_topics.call_step, pipeline.name, step, is_side_step)
        return ir.CallbackNode(label=step, callback=callback, metric=metric)
    return ir.CallNode(step, step, on_error=OnError.BLAME, carries_parameters=True, metric=metric)


def _no_output(pipeline: str, request: Packet) -> ir.Outcome:
    message = (
        f"pipeline '{pipeline}' has no spec.output to answer with; its steps are running, "
        f"and their results go to /v2/pipelines/{pipeline}/results"
    )
    return 0, request.replace(tensors=(), code=Code.STEP_FAILED, message=message)


def _taps(
    pipeline: Pipeline, listeners: Sequence[Pipeline], feeders: Feeders, settings: Settings
) -> dict[Stream, list[_FeederEntry]]:
    """For each of this pipeline's streams that others listen to, where its packets must go."""
    entries: dict[Stream, list[_FeederEntry]] = defaultdict(list)
    for listener in listeners:
        assert listener.input is not None
        graph, nodes = _feeder(listener, listener.input, settings)
        feeder = feeders.shared(listener.name, listener, graph)
        for stream in pipeline.streams & nodes.keys():
            entries[stream].append((feeder, nodes[stream]))
        for warning in dangling_references(pipeline, listener):
            log.warning("%s", warning)
    return entries


def dangling_references(pipeline: Pipeline, listener: Pipeline) -> Iterator[str]:
    """A warning for each of the listener's references to something that the pipeline lacks."""
    for source in listener.input.references if listener.input else ():
        if source.stream.pipeline == pipeline.name and source.stream not in pipeline.streams:
            lack = f"step {source.stream.step!r}" if source.stream.step else "output"
            problem = f"{source.part.value!r} never comes: {pipeline.name!r} has no {lack}"
            yield source.part.locate(problem)


def _feeder(
    pipeline: Pipeline, spec: JoinSpec, settings: Settings
) -> tuple[ir.Graph, dict[Stream, int]]:
    """The graph, and its entries."""
    streams = dict.fromkeys((source.stream for source in spec.references), Multiplicity.ONCE)
    builder = _IrBuilder(streams)
    window_us = spec.window_us if spec.has_window else 0
    for stream in streams:
        entry = ir.EntryNode(label=stream.owner, window_us=window_us)
        builder.producers[stream] = builder.add(entry)
    name = pipeline.name
    call = ir.CallNode(name, name, on_error=OnError.YIELD, carries_parameters=True)
    result = builder.add_join(spec, call)
    if pipeline.output and settings.results:
        keep = partial(settings.results.keep, name, "")
        builder.add_callback(result, name, keep, Only.EITHER)
    if pipeline.output and settings.topics:
        publish = partial(settings.topics.publish_result, pipeline)
        builder.add_callback(result, name, publish, Only.EITHER)
    graph = builder.graph(settings.max_backlog)
    if len({stream.pipeline for stream in streams}) > 1:
        graph = replace(graph, key_window_us=spec.window_us)
    return graph, builder.producers


def _feed(entries: Sequence[_FeederEntry], packet: Packet) -> ir.Outcome:
    for feeder, entry in entries:
        feeder.feed(entry, packet)
    return 0, packet


class _PendingEdge(NamedTuple):
    """An edge into a join that has not been added yet."""

    origin: Stream | int  # a stream's node may not have been added yet
    packets: Multiplicity
    edge: ir.Edge = ir.Edge(_UNSET, _UNSET, takes_rest=True)


class _IrBuilder:
    """Turns Seldon's sources, joins and triggers into the nodes and edges of the graph IR."""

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
            return [_PendingEdge(target, Multiplicity.after([join], (e.packets for e in edges)))]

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

    def graph(self, max_backlog: int) -> ir.Graph:
        edges = (
            replace(edge, source=self.producers[origin] if isinstance(origin, Stream) else origin)
            for origin, edge in self._edges
        )
        graph = ir.Graph("pipeline", tuple(self._nodes), tuple(edges))
        return replace(graph, is_schemaless=True, reads_headers=True, max_backlog=max_backlog)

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
