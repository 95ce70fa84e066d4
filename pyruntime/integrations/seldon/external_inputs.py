"""Implements `spec.input`, by which a pipeline (a listener) is fed by other pipelines.

Each listener has a feeder: a graph with no name and no caller, which joins what the others send to
its entries, calls the listener, and keeps the result. A tap is a callback in one of the others that
sends a stream's packets to the feeders.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from pyruntime._core import GraphScheduler, Packet
from pyruntime.graphs import ir
from pyruntime.graphs.definition import Feeders
from pyruntime.graphs.ir import Only
from pyruntime.integrations.seldon.dataflow import Multiplicity
from pyruntime.integrations.seldon.ir_builder import IrBuilder
from pyruntime.integrations.seldon.pipeline import JoinSpec, Pipeline, Stream
from pyruntime.integrations.seldon.settings import Settings

log = logging.getLogger("pyruntime")

_FeederEntry = tuple[GraphScheduler, int]  # a feeder, and its node


def taps(
    pipeline: Pipeline, listeners: Sequence[Pipeline], feeders: Feeders | None, settings: Settings
) -> tuple[dict[Stream, ir.Callback], tuple[GraphScheduler, ...]]:
    """A tap for each of this pipeline's streams that others listen to, and the feeders fed."""
    if feeders is None:
        return {}, ()
    entries: dict[Stream, list[_FeederEntry]] = defaultdict(list)
    for listener in listeners:
        assert listener.input is not None
        graph, nodes = _feeder(listener, listener.input, settings)
        feeder = feeders.shared(listener.name, listener, graph)
        for stream in pipeline.streams & nodes.keys():
            entries[stream].append((feeder, nodes[stream]))
        for warning in dangling_references(pipeline, listener):
            log.warning("%s", warning)
    fed = {feeder: None for targets in entries.values() for feeder, _ in targets}
    return {stream: partial(_feed, targets) for stream, targets in entries.items()}, tuple(fed)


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
    builder = IrBuilder(streams)
    window_us = spec.window_us if spec.has_window else 0
    for stream in streams:
        entry = ir.EntryNode(label=stream.owner, window_us=window_us)
        builder.producers[stream] = builder.add(entry)
    call = ir.CallNode(
        label=pipeline.name,
        model=pipeline.name,
        on_error=ir.OnError.YIELD,
        carries_parameters=True,
    )
    result = builder.add_join(spec, call)
    if pipeline.output and settings.results:
        keep = partial(settings.results.keep, pipeline.name, "")
        builder.add_callback(result, pipeline.name, keep, Only.EITHER)
    if pipeline.output and settings.topics:
        publish = partial(settings.topics.publish_result, pipeline)
        builder.add_callback(result, pipeline.name, publish, Only.EITHER)
    graph = builder.graph(settings.max_backlog)
    if len({stream.pipeline for stream in streams}) > 1:
        graph = replace(graph, key_window_us=spec.window_us)
    return graph, builder.producers


def _feed(entries: Sequence[_FeederEntry], packet: Packet, _: float | None) -> ir.Outcome:
    for feeder, entry in entries:
        feeder.feed(entry, packet)
    return 0, packet
