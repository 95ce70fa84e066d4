"""Which models a graph needs, the order in which they load, and which must switch together."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set

from pyruntime.graphs.steps import StepsOf
from pyruntime.repository.model_spec import ModelSpec


def steps_of(specs: Mapping[str, ModelSpec]) -> dict[str, list[str]]:
    return {name: spec.steps for name, spec in specs.items()}


def with_steps(name: str, steps: StepsOf) -> set[str]:
    """A model and its steps, however deep."""
    found, waiting = {name}, [name]
    for one in waiting:
        waiting += (new := set(steps.get(one, ())) - found)
        found |= new
    return found


def steps_first(names: Iterable[str], steps: StepsOf) -> list[str]:
    return sorted(names, key=lambda name: len(with_steps(name, steps)))


def groups_of(names: Set[str], graphs: Iterable[str], steps: StepsOf) -> list[set[str]]:
    """Partitions those of `names` that the `graphs` need, so that no graph needs two groups."""
    groups: list[set[str]] = []
    for graph in graphs:
        if members := with_steps(graph, steps) & names:
            joined = members.union(*(one for one in groups if one & members))
            groups = [*(one for one in groups if not one & members), joined]
    return groups
