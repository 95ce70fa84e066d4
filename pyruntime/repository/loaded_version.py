"""One loaded version of a model, and how it goes without dropping a request."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

from pyruntime.graphs.steps import Models
from pyruntime.repository.catalog import Version
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.supervisor.instances import Instances

_FIRST_PAUSE_S = 0.002
_LONGEST_PAUSE_S = 0.1


@dataclass(eq=False)
class LoadedVersion:
    version: Version
    draft: ModelSpec  # which keeps a copy of its files in being
    instances: Instances | None = None  # a graph has none
    steps: set[LoadedVersion] = field(default_factory=set)  # what a graph is bound to
    callers: set[LoadedVersion] = field(default_factory=set)  # the graphs that are bound to this
    is_retired: bool = False
    is_kept: bool = False  # only because a graph pins it; its model's policy does not select it

    def __post_init__(self) -> None:
        for step in self.steps:
            step.callers.add(self)

    async def drain_and_stop(self) -> None:
        """For a version that new requests no longer find. A graph's open runs still call it."""
        pause = _FIRST_PAUSE_S
        model = self.version.model
        while self.callers or model.open_calls or model.backlog:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        self.version.counters.on_stop(model)
        for step in self.steps:
            step.callers.remove(self)
        if self.instances is not None:
            await self.instances.unload()


Versions = dict[int, LoadedVersion]


def configs_in(served: Mapping[str, Versions]) -> Models:
    return {
        name: {number: one.version.config for number, one in versions.items()}
        for name, versions in served.items()
    }
