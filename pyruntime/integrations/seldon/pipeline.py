"""A Pipeline, with its defaults filled in and its references resolved."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pyruntime.graphs.ir import Join
from pyruntime.graphs.manifest_document import Part

INPUTS = "inputs"
OUTPUTS = "outputs"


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
