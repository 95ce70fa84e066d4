"""Pipelines that are fed by others.

Each has a feeder: a graph with no name and no caller, which joins what the others bring to its
entries, calls the pipeline, and keeps the result. The others reach it through their taps.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from pyruntime._core import GraphScheduler, Packet
from pyruntime.graphs import ir
from pyruntime.graphs.feeders import Feeders
from pyruntime.graphs.ir import Only
from pyruntime.integrations.seldon.flow import Pace
from pyruntime.integrations.seldon.pipeline import Inlet, Pipeline, Stream
from pyruntime.integrations.seldon.settings import Settings
from pyruntime.integrations.seldon.wiring import Wiring

log = logging.getLogger("pyruntime")

_Entry = tuple[GraphScheduler, int]  # a feeder, and its node


def taps(
    pipeline: Pipeline, listeners: Sequence[Pipeline], feeders: Feeders, settings: Settings
) -> tuple[dict[Stream, ir.Callback], tuple[GraphScheduler, ...]]:
    """What passes on each of this pipeline's streams that others listen to, and their feeders."""
    entries: dict[Stream, list[_Entry]] = defaultdict(list)
    for listener in listeners:
        assert listener.input is not None
        graph, nodes = _feeder(listener, listener.input, settings)
        feeder = feeders.shared(listener.name, listener, graph)
        for stream in pipeline.streams & nodes.keys():
            entries[stream].append((feeder, nodes[stream]))
        for warning in never_coming(pipeline, listener):
            log.warning("%s", warning)
    fed = {feeder: None for targets in entries.values() for feeder, _ in targets}
    return {stream: partial(_feed, targets) for stream, targets in entries.items()}, tuple(fed)


def never_coming(pipeline: Pipeline, listener: Pipeline) -> Iterator[str]:
    """A warning for each of the listener's references to something that the pipeline lacks."""
    for source in listener.input.awaited if listener.input else ():
        if source.stream.pipeline == pipeline.name and source.stream not in pipeline.streams:
            lack = f"step {source.stream.step!r}" if source.stream.step else "output"
            problem = f"{source.part.value!r} never comes: {pipeline.name!r} has no {lack}"
            yield source.part.locate(problem)


def _feeder(
    pipeline: Pipeline, inlet: Inlet, settings: Settings
) -> tuple[ir.Graph, dict[Stream, int]]:
    """The graph, and its entries."""
    streams = dict.fromkeys((source.stream for source in inlet.awaited), Pace.ONCE)
    wiring = Wiring(streams)
    window_us = inlet.window_us if inlet.is_window_given else 0
    for stream in streams:
        entry = ir.Entry(label=stream.owner, window_us=window_us)
        wiring.yields[stream] = wiring.add(entry)
    call = ir.Call(
        label=pipeline.name,
        model=pipeline.name,
        on_error=ir.OnError.YIELD,
        carries_parameters=True,
    )
    result = wiring.receive(inlet, call)
    if pipeline.output and settings.results:
        keep = ir.Host(
            label=pipeline.name, callback=partial(settings.results.keep, pipeline.name, "")
        )
        wiring.follow(result, keep, Only.EITHER)
    if pipeline.output and settings.topics:
        publish = partial(settings.topics.publish_result, pipeline)
        wiring.follow(result, ir.Host(label=pipeline.name, callback=publish), Only.EITHER)
    graph = wiring.graph(settings.max_backlog)
    if len({stream.pipeline for stream in streams}) > 1:
        graph = replace(graph, key_window_us=inlet.window_us)
    return graph, wiring.yields


def _feed(entries: Sequence[_Entry], packet: Packet, _: float | None) -> ir.Outcome:
    for feeder, entry in entries:
        feeder.feed(entry, packet)
    return 0, packet
