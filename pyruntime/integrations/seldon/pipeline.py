"""A Pipeline, with its defaults filled in and its references resolved, and the analysis of how its
streams depend on each other: cycles, repeats and side steps.
"""

from __future__ import annotations

import contextlib
import enum
import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from pyruntime.graphs.ir import Join
from pyruntime.graphs.manifest_document import Part
from pyruntime.graphs.steps import reachable

INPUTS = "inputs"
OUTPUTS = "outputs"


class Multiplicity(enum.IntEnum):
    """How many packets one request can put on a stream."""

    ONCE = enum.auto()
    SEVERAL = enum.auto()  # it comes after an `any` join
    CYCLIC = enum.auto()  # it is in or after a cycle

    @staticmethod
    def after(joins: Collection[Join], incoming: Iterable[Multiplicity]) -> Multiplicity:
        return max([Multiplicity.SEVERAL if Join.ANY in joins else Multiplicity.ONCE, *incoming])


class Stream(NamedTuple):
    """What goes into or comes out of a step or a pipeline. In Seldon, each is a Kafka topic."""

    pipeline: str
    step: str  # empty for the pipeline's own
    side: str  # INPUTS or OUTPUTS

    @property
    def owner(self) -> str:
        return self.step or self.pipeline


@dataclass(frozen=True)
class Source:
    """All of a list's references to one stream."""

    stream: Stream
    tensors: tuple[str, ...]  # empty is all
    renames: Mapping[str, str]
    part: Part  # the first of the references

    def takes(self, tensor: str) -> bool:
        return not self.tensors or tensor in self.tensors

    def renamed(self, tensor: str) -> str:
        return self.renames.get(tensor, tensor)


@dataclass(frozen=True)
class JoinSpec:
    """What a step, a pipeline's output or its external input waits for."""

    sources: tuple[Source, ...]
    join: Join  # INNER if there is one source
    triggers: tuple[Source, ...]
    triggers_join: Join
    window_us: int
    has_window: bool  # if not, an inner join waits for as long as its sources may come

    @property
    def references(self) -> tuple[Source, ...]:
        """Every stream that it waits for."""
        return self.sources + self.triggers


@dataclass(frozen=True)
class Step:
    name: str  # the model's
    join_spec: JoinSpec
    batch_rows: int  # zero is no batching
    batch_window_us: int  # zero if it is not given
    part: Part  # its name


@dataclass(frozen=True, eq=False)
class Pipeline:
    name: str
    steps: tuple[Step, ...]
    output: JoinSpec | None
    input: JoinSpec | None  # from other pipelines
    max_visits: int  # zero unless cycles are allowed

    def inputs(self, step: str = "") -> Stream:
        return Stream(self.name, step, INPUTS)

    def outputs(self, step: str = "") -> Stream:
        return Stream(self.name, step, OUTPUTS)

    @property
    def streams(self) -> set[Stream]:
        return {self.inputs(), *self.join_specs, *(self.outputs(step.name) for step in self.steps)}

    @property
    def join_specs(self) -> dict[Stream, JoinSpec]:
        """By the stream that each produces. The external input is not among them."""
        join_specs = {self.inputs(step.name): step.join_spec for step in self.steps}
        return join_specs | ({self.outputs(): self.output} if self.output else {})

    def multiplicities(self) -> dict[Stream, Multiplicity]:
        dependencies, join_specs = self._dependencies(), self.join_specs
        found = dict.fromkeys(dependencies, Multiplicity.CYCLIC)
        sorter = TopologicalSorter(dependencies)
        with contextlib.suppress(CycleError):  # it still sorts all that depends on no cycle
            sorter.prepare()
        while ready := sorter.get_ready():
            for stream in ready:
                spec = join_specs.get(stream)
                joins = (spec.join, spec.triggers_join) if spec else ()
                found[stream] = Multiplicity.after(joins, (found[s] for s in dependencies[stream]))
            sorter.done(*ready)
        return found

    def side_steps(self) -> list[str]:
        """The steps whose results the output does not depend on, as data or as triggers."""
        needed = reachable(self.outputs(), self._dependencies())
        return [step.name for step in self.steps if self.outputs(step.name) not in needed]

    def steps_downstream_of(self, first: Step) -> list[Step]:
        """The step, and those whose data derives from its input."""
        data = {
            stream: [source.stream for source in spec.sources]
            for stream, spec in self.join_specs.items()
        }
        dependencies, origin = self._dependencies() | data, self.inputs(first.name)
        return [s for s in self.steps if origin in reachable(self.inputs(s.name), dependencies)]

    def refuse_cycles(self) -> None:
        join_specs, dependencies = self.join_specs, self._dependencies()
        if self.max_visits:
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

    def _dependencies(self) -> dict[Stream, list[Stream]]:
        dependencies = {
            stream: [source.stream for source in spec.references]
            for stream, spec in self.join_specs.items()
        }
        for step in self.steps:
            dependencies[self.outputs(step.name)] = [self.inputs(step.name)]
        return dependencies | {self.inputs(): []}
