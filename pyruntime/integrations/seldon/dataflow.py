"""Analyses how a pipeline's streams depend on each other: cycles, repeats and side steps."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from pyruntime.graphs.ir import Join
from pyruntime.integrations.seldon.pipeline import Pipeline, Step, Stream

T = TypeVar("T")


class Multiplicity(enum.IntEnum):
    """How many packets one request can put on a stream."""

    ONCE = enum.auto()
    SEVERAL = enum.auto()  # it comes after an `any` join
    CYCLIC = enum.auto()  # it is in or after a cycle


def multiplicities(pipeline: Pipeline) -> dict[Stream, Multiplicity]:
    dependencies, join_specs = _dependencies(pipeline), pipeline.join_specs
    found = dict.fromkeys(dependencies, Multiplicity.CYCLIC)
    sorter = TopologicalSorter(dependencies)
    with contextlib.suppress(CycleError):  # it still sorts all that depends on no cycle
        sorter.prepare()
    while ready := sorter.get_ready():
        for stream in ready:
            if spec := join_specs.get(stream):
                groups = (spec.join, spec.sources), (spec.triggers_join, spec.triggers)
                found[stream] = max(
                    multiplicity_of_join(join, (found[source.stream] for source in group))
                    for join, group in groups
                )
            else:
                found[stream] = max(
                    (found[one] for one in dependencies[stream]), default=Multiplicity.ONCE
                )
        sorter.done(*ready)
    return found


def multiplicity_of_join(join: Join, incoming: Iterable[Multiplicity]) -> Multiplicity:
    return max([Multiplicity.SEVERAL if join is Join.ANY else Multiplicity.ONCE, *incoming])


def side_steps(pipeline: Pipeline) -> list[str]:
    """The steps whose results the output does not depend on, as data or as triggers."""
    needed = reachable(pipeline.outputs(), _dependencies(pipeline))
    return [step.name for step in pipeline.steps if pipeline.outputs(step.name) not in needed]


def steps_downstream_of(first: Step, pipeline: Pipeline) -> list[Step]:
    """The step, and those whose data derives from its input."""
    data = {
        stream: [source.stream for source in spec.sources]
        for stream, spec in pipeline.join_specs.items()
    }
    dependencies, origin = _dependencies(pipeline) | data, pipeline.inputs(first.name)
    return [
        one
        for one in pipeline.steps
        if origin in reachable(pipeline.inputs(one.name), dependencies)
    ]


def refuse_cycles(pipeline: Pipeline) -> None:
    join_specs, dependencies = pipeline.join_specs, _dependencies(pipeline)
    if pipeline.max_visits:
        dependencies = {stream: dependencies[stream] for stream in join_specs}
        remedy = "no model is called on it, so it would never end; refer to a step's outputs"
    else:
        remedy = "set allowCycles and maxStepRevisits if that is meant"
    try:
        TopologicalSorter(dependencies).prepare()
    except CycleError as error:
        cycle: list[Stream] = error.args[1]  # each feeds the next, and the last is the first
        closing = next(
            source
            for earlier, later in itertools.pairwise(cycle)
            if later in join_specs
            for source in join_specs[later].references
            if source.stream == earlier
        )
        names = [stream.owner for stream in cycle[1:] if stream in join_specs]
        path = " -> ".join([*names, names[0]])
        closing.part.refuse(f"{closing.part.value!r} closes a cycle, {path}; {remedy}")


def _dependencies(pipeline: Pipeline) -> dict[Stream, list[Stream]]:
    dependencies = {
        stream: [source.stream for source in spec.references]
        for stream, spec in pipeline.join_specs.items()
    }
    for step in pipeline.steps:
        dependencies[pipeline.outputs(step.name)] = [pipeline.inputs(step.name)]
    return dependencies | {pipeline.inputs(): []}


def reachable(start: T, successors: Mapping[T, Iterable[T]]) -> dict[T, T]:
    """Each with its predecessor on a shortest path."""
    before, queue = {start: start}, [start]
    for one in queue:
        for other in successors.get(one, ()):
            if other not in before:
                before[other] = one
                queue.append(other)
    return before
