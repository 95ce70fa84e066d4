"""A transcript: the inputs and outputs of every step of one request to a graph.

The server builds it (telemetry/transcripts.py), and sends it as MessagePack to `pyruntime verify`.
"""

from __future__ import annotations

import enum

import msgspec

Parameters = dict[str, bool | int | float | str]


class RecordedTensor(msgspec.Struct):
    name: str
    datatype: str
    shape: list[int]
    data: memoryview  # as the protocol's binary form has it
    parameters: Parameters = {}


class Role(enum.Enum):
    """What a node does with the tensors that reach it."""

    INPUT = "input"
    OUTPUT = "output"
    STEP = "step"  # replaces them with a model's outputs
    ROUTING = "routing"  # passes them on, or what Python makes of them


class RecordedEdge(msgspec.Struct):
    source: int
    renames: list[tuple[str, str]]
    takes_rest: bool


class RecordedNode(msgspec.Struct):
    role: Role
    label: str
    edges: list[RecordedEdge]  # those that bring it tensors


class RecordedCall(msgspec.Struct, kw_only=True):
    node: int | None  # in its graph's `nodes`; None for the request's own call
    model: str
    version: int
    request_id: str
    parameters: Parameters
    headers: list[tuple[bytes, bytes]]
    inputs: list[RecordedTensor]
    requested: list[str]  # empty is all
    outputs: list[RecordedTensor] = []
    error: str | None = None
    seconds: float | None = None  # None if the graph answered without waiting for it
    obstacle: str = ""  # why it must not be replayed: that would prove nothing, or do harm
    nodes: list[RecordedNode] = []  # if it is a graph
    renames_freely: bool = False  # an InferenceGraph names tensors to suit where they go
    calls: list[RecordedCall] = []  # a graph's, in the order that they were made
