"""What follows from which streams wait for which: cycles, repeats, and steps on the side."""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from pyruntime.graphs.definition import Definition
from pyruntime.graphs.ir import Join
from pyruntime.integrations.seldon.pipeline import Pipeline, Source, Step, Stream

T = TypeVar("T")


class Pace(enum.IntEnum):
    """How often one request can bring something."""

    ONCE = enum.auto()
    SEVERAL = enum.auto()  # it comes after an `any` join
    ROUNDS = enum.auto()  # it is in or after a cycle


def paces(pipeline: Pipeline) -> dict[Stream, Pace]:
    awaited, inlets = _awaited(pipeline), pipeline.inlets
    found = dict.fromkeys(awaited, Pace.ROUNDS)
    sorter = TopologicalSorter(awaited)
    with contextlib.suppress(CycleError):  # it still gives all that no cycle holds up
        sorter.prepare()
    while ready := sorter.get_ready():
        for stream in ready:
            if inlet := inlets.get(stream):
                found[stream] = max(
                    joined_pace(inlet.sources, inlet.join, found),
                    joined_pace(inlet.triggers, inlet.triggers_join, found),
                )
            else:
                found[stream] = max((found[one] for one in awaited[stream]), default=Pace.ONCE)
        sorter.done(*ready)
    return found


def joined_pace(sources: Iterable[Source], join: Join, known: Mapping[Stream, Pace]) -> Pace:
    least = Pace.SEVERAL if join is Join.ANY else Pace.ONCE
    return max([least, *(known[source.stream] for source in sources)])


def side_steps(pipeline: Pipeline) -> list[str]:
    """The steps whose results the output does not depend on, as data or as triggers."""
    needed = _reachable(pipeline.outputs(), _awaited(pipeline))
    return [step.name for step in pipeline.steps if pipeline.outputs(step.name) not in needed]


def steps_given_rows_of(first: Step, pipeline: Pipeline) -> list[Step]:
    """The step, and those whose data comes of what it is sent."""
    data = {
        stream: [source.stream for source in inlet.sources]
        for stream, inlet in pipeline.inlets.items()
    }
    awaited, origin = _awaited(pipeline) | data, pipeline.inputs(first.name)
    return [
        one for one in pipeline.steps if origin in _reachable(pipeline.inputs(one.name), awaited)
    ]


def refuse_cycles(pipeline: Pipeline) -> None:
    inlets, awaited = pipeline.inlets, _awaited(pipeline)
    if pipeline.max_visits:
        awaited = {stream: awaited[stream] for stream in inlets}
        remedy = "no model is called on it, so it would never end; refer to a step's outputs"
    else:
        remedy = "set allowCycles and maxStepRevisits if that is meant"
    try:
        TopologicalSorter(awaited).prepare()
    except CycleError as error:
        cycle: list[Stream] = error.args[1]  # each feeds the next, and the last is the first
        closing = next(
            source
            for earlier, later in itertools.pairwise(cycle)
            if later in inlets
            for source in inlets[later].awaited
            if source.stream == earlier
        )
        names = [stream.owner for stream in cycle[1:] if stream in inlets]
        path = " -> ".join([*names, names[0]])
        closing.part.refuse(f"{closing.part.value!r} closes a cycle, {path}; {remedy}")


def refuse_loops(fed: Definition, definitions: Mapping[str, Definition]) -> None:
    """Refuse a pipeline that would set off one of its sources, by feeding or calling graphs."""
    sets_off = {name: list(one.steps) for name, one in {**definitions, fed.name: fed}.items()}
    for name, one in definitions.items():
        for source in one.sources:
            sets_off.setdefault(source, []).append(name)
    before = _reachable(fed.name, sets_off)
    for source, part in fed.sources.items():
        if source in before:
            path = [source]
            while path[-1] != fed.name:
                path.append(before[path[-1]])
            loop = " -> ".join([*reversed(path), fed.name])
            part.refuse(f"{part.value!r} closes a loop of pipelines that nothing ends, {loop}")


def _awaited(pipeline: Pipeline) -> dict[Stream, list[Stream]]:
    awaited = {
        stream: [source.stream for source in inlet.awaited]
        for stream, inlet in pipeline.inlets.items()
    }
    for step in pipeline.steps:
        awaited[pipeline.outputs(step.name)] = [pipeline.inputs(step.name)]
    return awaited | {pipeline.inputs(): []}


def _reachable(start: T, onward: Mapping[T, Iterable[T]]) -> dict[T, T]:
    """Each with the one that comes before it on a shortest way."""
    before, queue = {start: start}, [start]
    for one in queue:
        for other in onward.get(one, ()):
            if other not in before:
                before[other] = one
                queue.append(other)
    return before
