"""What a dialect makes of a document, and what the repository gives it to compile that with."""

from __future__ import annotations

import importlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.graphs.documents import Document, Part
from pyruntime.graphs.feeders import Feeders
from pyruntime.graphs.steps import Models
from pyruntime.integrations.seldon.results import Results
from pyruntime.integrations.seldon.topics import Topics
from pyruntime.options import Options

if TYPE_CHECKING:
    from pyruntime.graphs.diagram import Diagram

# By kind, the module whose `read(document, options)` returns a Definition. That runs off the
# loop, and raises ConfigError for all that can be refused without knowing the models.
DIALECTS = {
    "InferenceGraph": "pyruntime.integrations.kserve.definition",
    "Pipeline": "pyruntime.integrations.seldon.definition",
}


class Definition(Protocol):
    """A graph that is sound in itself."""

    @property
    def name(self) -> str: ...

    @property
    def steps(self) -> Mapping[str, Part]:
        """The local models and graphs that it calls, each with the first place that names it."""

    @property
    def sources(self) -> Mapping[str, Part]:
        """Likewise, the graphs that feed it. It does not wait for them."""

    def compile(self, scope: Scope) -> tuple[ModelConfig, ir.Graph]:
        """The configuration is only for metadata. Raises ConfigError.

        It runs on the loop, and again whenever a step, or a graph that this one feeds, comes,
        changes or goes. Every step is in `scope.models`, and none is decoupled.
        """

    def misfits(self, models: Models) -> Iterable[str]:
        """Where its steps' declared tensors do not meet, which `compile` leaves to each request."""

    def draw(self, models: Models) -> Diagram:
        """Any of its steps may be missing from `models`."""

    def warnings(self, definitions: Mapping[str, Definition]) -> Iterable[str]:
        """What it expects of its sources that these graphs do not give."""


@dataclass(frozen=True)
class Scope:
    options: Options
    models: Models
    definitions: Mapping[str, Definition]  # every graph that has been read, loaded or not
    listeners: Sequence[Definition] = ()  # the loaded graphs whose `sources` have this one
    results: Results | None = None  # None if none are kept
    feeders: Feeders | None = None  # None if the graph is only being checked
    topics: Topics | None = None  # None likewise, or without Kafka


def define(document: Document, options: Options) -> Definition:
    """Raises ConfigError."""
    definition: Definition = importlib.import_module(DIALECTS[document.kind]).read(
        document, options
    )
    return definition
