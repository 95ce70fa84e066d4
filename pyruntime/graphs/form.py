"""The one graph form. It is plain data, so a graph can be checked with no server."""

from __future__ import annotations

from dataclasses import dataclass

LATEST = -1


@dataclass(frozen=True)
class Input:
    """Yields the request's tensors. It is always node 0."""


@dataclass(frozen=True)
class Call:
    """Sends what arrives to a model, and yields the model's response."""

    label: str  # names the step in errors
    model: str
    version: int  # or LATEST
    outputs: tuple[str, ...]  # what the model is asked for


@dataclass(frozen=True)
class Output:
    """Answers the caller with what arrives."""


Node = Input | Call | Output


@dataclass(frozen=True)
class Edge:
    """Carries some of a node's tensors to another node, which fires when all its edges have."""

    source: int
    target: int
    tensors: tuple[tuple[str, str], ...]  # each one's name at the source, and at the target


@dataclass(frozen=True)
class Graph:
    kind: str  # the dialect's word for a graph, for errors: "ensemble"
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]  # each goes to a later node
    max_calls_per_step: int = 0  # at a time, across requests; zero is any number
