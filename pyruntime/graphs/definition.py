"""The interface between the repository and a graph that a plugin has read from a manifest."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.feeders import Feeders
from pyruntime.graphs.manifest_document import Part
from pyruntime.graphs.steps import Caller, Models

if TYPE_CHECKING:
    from pyruntime.graphs.diagram import Diagram


class Definition(Caller, Protocol):
    """A graph whose manifest is valid. It has not yet been checked against its steps' models."""

    @property
    def sources(self) -> Mapping[str, Part]:
        """The graphs that feed it, each with the first field that names it. They may load later."""

    def compile(self, scope: Scope) -> tuple[ModelConfig, ir.Graph]:
        """The configuration is only for metadata. Raises ConfigError.

        It runs on the loop, and again whenever a step, or a graph that this one feeds, comes,
        changes or goes. Every step is in `scope.models`, and none is decoupled.
        """

    def tensor_mismatches(self, models: Models) -> Iterable[str]:
        """Mismatches between its steps' declared tensors. `compile` does not check for them."""

    def draw(self, models: Models) -> Diagram:
        """Any of its steps may be missing from `models`."""

    def warnings(self, definitions: Mapping[str, Definition]) -> Iterable[str]:
        """What it expects of its sources that these graphs do not give."""


@dataclass(frozen=True)
class Scope:
    """What the repository knows when it compiles a graph."""

    models: Models
    definitions: Mapping[str, Definition]  # every graph that has been read, loaded or not
    listeners: Sequence[Definition] = ()  # the loaded graphs whose `sources` have this one
    feeders: Feeders | None = None  # None if the graph is only being checked
