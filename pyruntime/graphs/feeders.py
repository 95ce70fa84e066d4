"""The registry of feeders. A feeder is a graph with no name and no caller: it joins what other
graphs feed to its EntryNodes, and then calls the graph that listens to them.
"""

from __future__ import annotations

from collections.abc import Callable

from pyruntime._core import GraphScheduler
from pyruntime.config.schema import ModelConfig
from pyruntime.graphs import ir


class Feeders:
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
