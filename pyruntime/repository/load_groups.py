"""Which models must change together, because one graph needs them."""

from __future__ import annotations

from collections.abc import Iterable, Set

from pyruntime.graphs.steps import StepsOf


def with_steps(name: str, steps_of: StepsOf) -> set[str]:
    """A model and its steps, however deep."""
    found, waiting = {name}, [name]
    for one in waiting:
        waiting += (steps := set(steps_of.get(one, ())) - found)
        found |= steps
    return found


def steps_first(names: Iterable[str], steps_of: StepsOf) -> list[str]:
    return sorted(names, key=lambda name: len(with_steps(name, steps_of)))


def groups_of(names: Set[str], graphs: Iterable[str], steps_of: StepsOf) -> list[set[str]]:
    """Those of `names` that the `graphs` need, such that no graph needs two of the groups."""
    groups: list[set[str]] = []
    for graph in graphs:
        if members := with_steps(graph, steps_of) & names:
            joined = members.union(*(one for one in groups if one & members))
            groups = [*(one for one in groups if not one & members), joined]
    return groups
