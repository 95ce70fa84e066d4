"""What a graph's steps were given and gave, as the server sends it to `pyruntime.verify`."""

from __future__ import annotations

import enum

import msgspec

Parameters = dict[str, bool | int | float | str]


class Tensor(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: memoryview  # as the protocol's binary form has it
    parameters: Parameters = {}


class Role(enum.Enum):
    """What a node does with the tensors that reach it."""

    INPUT = "input"
    OUTPUT = "output"
    STEP = "step"  # gives others in their place
    ROUTING = "routing"  # passes them on, or what Python makes of them


class Edge(msgspec.Struct):
    source: int
    renames: list[tuple[str, str]]
    takes_rest: bool


class Node(msgspec.Struct):
    role: Role
    label: str
    edges: list[Edge]  # those that bring it tensors


class Call(msgspec.Struct, kw_only=True):
    node: int | None  # in its graph's `nodes`; None for the request's own call
    model: str
    version: int
    request_id: str
    parameters: Parameters
    headers: list[tuple[bytes, bytes]]
    inputs: list[Tensor]
    requested: list[str]  # empty is all
    outputs: list[Tensor] = []
    error: str | None = None
    seconds: float | None = None  # None if the graph answered without waiting for it
    obstacle: str = ""  # why a second call would prove nothing, or would do harm
    nodes: list[Node] = []  # if it is a graph
    renames_freely: bool = False  # an InferenceGraph names tensors to suit where they go
    calls: list[Call] = []  # a graph's, in the order that they were made
