"""The counters of a version that are not among its statistics, and how they outlast a reload."""

from __future__ import annotations

from collections import Counter

from pyruntime import _core

# By a counter's kind, and then a graph's node and step if it is one of theirs.
Counts = Counter[tuple[str, ...]]


def counts_of(model: _core.Model) -> Counts:
    counts: Counts = Counter({("refusals",): model.model_quota.refusals})
    if isinstance(model, _core.GraphScheduler):
        counts["dropped",] = model.dropped
        counts["refused",] = model.refused
        # One step may stand in the graph several times, once for each way to it.
        for node, step, *values in model.step_statistics:
            for kind, value in zip(("successes", "failures", "ns"), values, strict=True):
                counts[kind, node, step] += value
    return counts


class Counters:
    """Shared by a version and those that replace it, which count side by side for a while."""

    def __init__(self, model: _core.Model) -> None:
        self._models = [model]
        self._stopped: Counts = Counter()

    def add(self, model: _core.Model) -> None:
        self._models.append(model)

    def on_stop(self, model: _core.Model) -> None:
        self._models.remove(model)
        self._stopped.update(counts_of(model))

    def read(self) -> Counts:
        total = self._stopped.copy()
        for model in self._models:
            total.update(counts_of(model))
        return total
