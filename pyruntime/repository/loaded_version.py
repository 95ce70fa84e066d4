"""One loaded version of a model or graph: its counters, and how it drains before it stops."""

from __future__ import annotations

import asyncio
from collections import Counter
from dataclasses import dataclass, field

from pyruntime import _core
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir
from pyruntime.repository.model_spec import ModelSpec
from pyruntime.repository.sources.snapshots import Snapshot
from pyruntime.supervisor.instances import Instances
from pyruntime.supervisor.restarts import Health
from pyruntime.supervisor.runtime import Runtime

# The key is a counter's kind, followed by a graph's node and step if it counts for one of those.
Counts = Counter[tuple[str, ...]]


@dataclass(eq=False)
class LoadedVersion:
    spec: ModelSpec  # holding it keeps a temporary copy of the model's files from being removed
    config: ModelConfig  # completed and validated
    model: _core.Model
    # Only a model with workers has these.
    instances: Instances | None = None
    snapshot: Snapshot | None = None
    load_seconds: float = 0.0
    memory_bytes: int = 0  # the heap of its workers, when they had loaded
    # Only a graph has these.
    graph: ir.Graph | None = None
    steps: set[LoadedVersion] = field(default_factory=set)  # the versions that it is bound to
    fused: list[LoadedVersion] = field(default_factory=list)  # those that run its fused steps

    def __post_init__(self) -> None:
        self.definition = self.spec.definition  # if it is a graph from a manifest
        self.counters = Counters(self.model)
        self.callers: set[LoadedVersion] = set()  # the graphs that are bound to it
        self.is_retired = False  # it is draining, or has stopped
        self._own_health: Health = self.instances.health if self.instances else Health()
        self._has_drained = asyncio.Event()
        for step in self.steps:
            step.callers.add(self)

    @property
    def health(self) -> Health:
        """The workers of fused steps have no public name, so they count for their ensemble."""
        parts = [one._own_health for one in (self, *self.fused)]
        worst = max(parts, key=lambda one: (one.running < one.instances, bool(one.outage)))
        return Health(
            sum(one.instances for one in parts),
            sum(one.running for one in parts),
            sum(one.restarts for one in parts),
            worst.outage,
        )

    def inherit_counters(self, replaced: LoadedVersion) -> None:
        """Keeps statistics and metrics from resetting at a reload. Call it before this serves."""
        self.model.share_statistics(replaced.model)
        ending = [one for one in (replaced, *replaced.fused) if one not in self.fused]
        self._own_health.restarts += sum(one._own_health.restarts for one in ending)
        self.counters = replaced.counters
        self.counters.models.append(self.model)

    async def drain_and_stop(self, runtime: Runtime) -> None:
        """For a version that new requests no longer find. The graphs bound to it drain first."""
        while self.callers:
            await next(iter(self.callers))._has_drained.wait()
        await runtime.drained(self.model)
        self.counters.on_stop(self.model)
        for step in self.steps:
            step.callers.remove(self)
        self._has_drained.set()
        if self.instances:
            await self.instances.stop()


Versions = dict[int, LoadedVersion]


class Counters:
    """The counters that `Model.statistics` lacks, summed over a version and those it replaced."""

    def __init__(self, model: _core.Model) -> None:
        self.models = [model]  # more than one while a replaced version drains
        self._stopped: Counts = Counter()

    def on_stop(self, model: _core.Model) -> None:
        self.models.remove(model)
        self._stopped.update(_counts_of(model))

    def read(self) -> Counts:
        total = self._stopped.copy()
        for model in self.models:
            total.update(_counts_of(model))
        return total


def _counts_of(model: _core.Model) -> Counts:
    counts: Counts = Counter({("refusals",): model.model_quota.refusals})
    if isinstance(model, _core.GraphScheduler):
        counts["dropped",] = model.dropped
        counts["refused",] = model.refused
        # One step may be in the graph several times, once for each path to it.
        for node, step, *values in model.step_statistics:
            for kind, value in zip(("successes", "failures", "ns"), values, strict=True):
                counts[kind, node, step] += value
    return counts
