"""The interface between the repository and a graph that a plugin has read from a manifest."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pyruntime._core import GraphScheduler
from pyruntime.config.errors import choices
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.manifest_document import Part
from pyruntime.graphs.steps import Models, StepsOf, config_of, find_cycle

if TYPE_CHECKING:
    from pyruntime.graphs.diagram import Diagram


@dataclass(frozen=True)
class Definition(ABC):
    """A graph whose manifest is valid. It has not yet been checked against its steps' models."""

    name: str
    # Both give the first field of the manifest that has each name.
    steps: Mapping[str, Part]  # the local models and graphs that it calls
    sources: Mapping[str, Part]  # the graphs that feed it, which may load later

    @abstractmethod
    def compile(self, scope: Scope) -> tuple[ModelConfig, ir.Graph]:
        """The configuration is only for metadata. Raises ConfigError.

        It runs on the loop, and again whenever a step, or a graph that this one feeds, comes,
        changes or goes. Every step is in `scope.models`, and none is decoupled.
        """

    @abstractmethod
    def tensor_mismatches(self, models: Models) -> Iterable[str]:
        """Mismatches between its steps' declared tensors. `compile` does not check for them."""

    @abstractmethod
    def draw(self, models: Models) -> Diagram:
        """Any of its steps may be missing from `models`."""

    def warnings(self, definitions: Mapping[str, Definition]) -> Iterable[str]:
        """What it expects of its sources that these graphs do not give."""
        return ()

    def refuse_cycle(self, steps_of: StepsOf) -> None:
        if cycle := find_cycle(self.name, self.steps, steps_of):
            path = " -> ".join(map(repr, cycle))
            self.steps[cycle[1]].refuse(f"graphs call each other in a loop: {path}")

    def step_problems(self, models: Models, failed: Collection[str]) -> Iterator[str]:
        """One for each step that is missing, failed or decoupled."""
        for name, part in self.steps.items():
            if name in failed:
                yield part.locate(f"the model {name!r} failed to load")
            elif not models.get(name):
                others = {*models, *failed} - {self.name}
                add = "add it to a model repository, or describe it in a manifest"
                hint = choices(name, others) if others else add
                yield part.locate(f"there is no model or graph named {name!r}; {hint}")
            elif config_of(models, name).model_transaction_policy.decoupled:
                yield part.locate(
                    f"the model {name!r} is decoupled, but a step must answer exactly once; "
                    "only an ensemble in the model repository can pass a stream on"
                )


@dataclass(frozen=True)
class Scope:
    """What the repository knows when it compiles a graph."""

    models: Models
    definitions: Mapping[str, Definition]  # every graph that has been read, loaded or not
    listeners: Sequence[Definition] = ()  # the loaded graphs whose `sources` have this one
    feeders: Feeders | None = None  # None if the graph is only being checked


class Feeders:
    """The registry of feeders. A feeder is a graph with no name and no caller: it joins what other
    graphs feed to its EntryNodes, and then calls the graph that listens to them.
    """

    def __init__(self, lower: Callable[[ModelConfig, int, ir.Graph], GraphScheduler]) -> None:
        self._lower = lower
        self._current: dict[str, tuple[object, GraphScheduler]] = {}

    @property
    def schedulers(self) -> list[GraphScheduler]:
        return [scheduler for _, scheduler in self._current.values()]

    def dropped(self, name: str) -> int:
        """`GraphScheduler.dropped` of this graph's feeder, if it has one."""
        return self._current[name][1].dropped if name in self._current else 0

    def shared(self, name: str, definition: object, graph: ir.Graph) -> GraphScheduler:
        """All who ask with the same definition get one feeder, in which their packets can join."""
        if name not in self._current or self._current[name][0] is not definition:
            self._current[name] = definition, self._lower(ModelConfig(name=name), 1, graph)
        return self._current[name][1]
