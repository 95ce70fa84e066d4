"""Finds the step that delays a graph's answers the most.

A step's weight is the time that requests spend in it, waiting or running, in each second. Under
light load that finds the slowest step, counted as often as it runs. Under heavy load it finds the
one that limits the rate, since that is where the queue grows.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from msgspec import Struct

from pyruntime.graphs.diagram import Diagram, Edge, Node
from pyruntime.graphs.steps import reachable

_NEARLY_ALL = 0.9  # of a graph's requests: some are still on their way to a step


class StepLoad(NamedTuple):
    weight: float
    calls: int  # that were open at some time in the window


class Bottleneck(Struct):
    node: int
    share: float  # of the time on its path


class _Path(NamedTuple):
    """The heaviest path to a node, among those that the node waits for."""

    weight: float
    latency: float  # its steps' weights for each call, which ranks paths by their speed
    calls: int  # of its last step
    steps: tuple[int, ...]


def find(diagram: Diagram, loads: Mapping[int, StepLoad], requests: int) -> Bottleneck | None:
    """The heaviest step on the heaviest path to the output.

    `loads` has every step, and `requests` counts the graph's own calls as those do the steps'.
    """
    path = {node: loads[node].weight for node in _heaviest_path(diagram, loads, requests)}
    if len(loads) < 2 or not any(path.values()):
        return None
    node = max(path, key=path.__getitem__)
    return Bottleneck(node, path[node] / sum(path.values()))


def _heaviest_path(
    diagram: Diagram, loads: Mapping[int, StepLoad], requests: int
) -> tuple[int, ...]:
    """Where there is a cycle, it has every step that leads to the output."""
    outputs = [index for index, node in enumerate(diagram.nodes) if node.kind == "output"]
    if not outputs:
        return tuple(loads)
    edges_into = defaultdict(list)
    for edge in diagram.edges:
        edges_into[edge.target].append(edge)
    sources = {node: [edge.source for edge in edges] for node, edges in edges_into.items()}
    leading = {node: sources.get(node, []) for node in reachable(outputs[0], sources)}
    try:
        order = list(TopologicalSorter(leading).static_order())
    except CycleError:
        return tuple(node for node in leading if node in loads)

    paths: dict[int, _Path] = {}
    for node in order:
        awaited = _awaited(diagram.nodes[node], edges_into[node], paths, requests)
        path = max(awaited, default=_Path(0, 0, requests, ()))
        if node in loads:
            weight, calls = loads[node]
            latency = path.latency + weight / max(calls, 1)
            path = _Path(path.weight + weight, latency, calls, (*path.steps, node))
        paths[node] = path
    return paths[outputs[0]].steps


def _awaited(
    node: Node, edges: list[Edge], paths: Mapping[int, _Path], requests: int
) -> Iterator[_Path]:
    """An `any` join waits for a slower source only in requests that skip the quicker ones."""
    for are_triggers, join in ((False, node.join), (True, node.triggers_join)):
        sources = {edge.source for edge in edges if edge.is_trigger == are_triggers}
        covered = 0
        for path in sorted((paths[one] for one in sources), key=lambda one: one.latency):
            yield path
            covered += path.calls
            if join == "any" and covered >= _NEARLY_ALL * requests:
                break
