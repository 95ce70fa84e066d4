"""The metrics of graphs' steps and branches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pyruntime._core import GraphScheduler
from pyruntime.graphs.feeders import Feeders
from pyruntime.repository.catalog import Version
from pyruntime.telemetry.metrics.exposition import Labels, plain_family

_STEP_COUNTERS = (
    (
        "successes",
        1,
        "pyruntime_graph_step_success_total",
        "Times that the step or branch ran and succeeded",
    ),
    (
        "failures",
        1,
        "pyruntime_graph_step_failure_total",
        "Times that the step or branch ran and failed",
    ),
    (
        "ns",
        1000,
        "pyruntime_graph_step_duration_us_total",
        "Microseconds from the step's start to its answer",
    ),
)


def graph_families(models: Sequence[tuple[Labels, Version]], feeders: Feeders) -> Iterator[str]:
    graphs = [
        (at, one.model, one.counters.read())
        for at, one in models
        if isinstance(one.model, GraphScheduler)
    ]
    for kind, unit, name, meaning in _STEP_COUNTERS:
        steps = (
            ((*at, ("node", key[1]), ("step", key[2])), count // unit)
            for at, _, counts in graphs
            for key, count in counts.items()
            if key[0] == kind
        )
        yield plain_family("counter", name, meaning, steps)

    pipelines = [(at, graph, counts) for at, graph, counts in graphs if graph.outlives_answer]
    name = "pyruntime_graph_backlog"
    values = ((at, graph.backlog) for at, graph, _ in pipelines)
    yield plain_family("gauge", name, "Answered requests whose side steps are under way", values)
    name = "pyruntime_graph_dropped_total"
    values = ((at, counts["dropped",]) for at, _, counts in pipelines)
    yield plain_family("counter", name, "Side joins that gave up at joinWindowMs", values)
    name = "pyruntime_graph_feed_dropped_total"
    values = ((at, feeders.dropped(graph.name)) for at, graph, _ in pipelines)
    yield plain_family("counter", name, "Joins of spec.input that gave up likewise", values)
    name = "pyruntime_graph_refused_total"
    values = ((at, counts["refused",]) for at, _, counts in graphs)
    yield plain_family("counter", name, "Requests refused because of a full backlog", values)
