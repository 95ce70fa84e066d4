"""What the repository holds, and the state of each model."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from pyruntime import _core
from pyruntime.config.schema import ModelConfig
from pyruntime.repository.counters import Counters

if TYPE_CHECKING:
    from pyruntime.graphs import ir
    from pyruntime.graphs.definition import Definition


class State(enum.Enum):
    LOADING = "LOADING"
    READY = "READY"
    UNLOADING = "UNLOADING"  # only in the index
    UNAVAILABLE = "UNAVAILABLE"


@dataclass
class Health:
    """Of the workers of one version."""

    instances: int = 0  # that it is meant to have
    running: int = 0
    restarts: int = 0  # workers that died and were replaced
    outage: str = ""  # how the last of them ended, and why it has not restarted if it has not


@dataclass(eq=False)
class Version:
    """One loaded version of a model."""

    config: ModelConfig  # completed and validated
    model: _core.Model
    load_seconds: float = 0.0
    memory_bytes: int = 0  # the heap of its workers, when they had loaded
    own_health: Health = field(default_factory=Health)
    definition: Definition | None = None  # if it is a graph from a manifest
    graph: ir.Graph | None = None  # what it runs, if it is a graph of any dialect
    fused: list[Version] = field(default_factory=list)  # what runs an ensemble's fused steps

    def __post_init__(self) -> None:
        self.counters = Counters(self.model)

    @property
    def health(self) -> Health:
        """The workers of fused steps have no name of their own, so they are their ensemble's."""
        parts = [one.own_health for one in (self, *self.fused)]
        worst = max(parts, key=lambda one: (one.running < one.instances, bool(one.outage)))
        return Health(
            sum(one.instances for one in parts),
            sum(one.running for one in parts),
            sum(one.restarts for one in parts),
            worst.outage,
        )

    def count_on_from(self, replaced: Version) -> None:
        """Before it serves."""
        self.model.share_statistics(replaced.model)
        ending = [one for one in (replaced, *replaced.fused) if one not in self.fused]
        self.own_health.restarts += sum(one.own_health.restarts for one in ending)
        self.counters = replaced.counters
        self.counters.add(self.model)


@dataclass
class Entry:
    """A model that is meant to be serving. One that was unloaded has no entry."""

    name: str
    state: State = State.LOADING
    reason: str = ""  # why it is unavailable
    versions: dict[int, Version] = field(default_factory=dict)  # empty unless READY
    refused_reload: str = ""  # why it goes on as it was, until a later load succeeds


Catalog = dict[str, Entry]
