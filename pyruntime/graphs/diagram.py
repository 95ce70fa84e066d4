"""A graph of any dialect as its author thinks of it: steps, and the tensors between them.

This is what `/v2/models/NAME/graph` serves, with defaults left out, and what is drawn. The IR
that runs (`ir.py`) has more nodes, which only route.
"""

from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct

from pyruntime.config.schema import ModelConfig
from pyruntime.config.tensors import tensor_metadata
from pyruntime.graphs.ir import LATEST

INPUT = 0  # a diagram's first node

Dialect = Literal["ensemble", "InferenceGraph", "Pipeline"]
Kind = Literal[
    "input",
    "output",
    "model",  # a step that is a model or a graph of this server
    "remote",  # a step at a URL, or behind Kafka topics
    "feed",  # another pipeline, which feeds this one
    "split",  # takes one of its edges, by weight
    "switch",  # takes its first edge whose condition holds, or else the one that has none
    "collect",  # puts what its edges bring under their keys
    "fork",  # passes whatever comes to all of its edges
]
Join = Literal["inner", "outer", "any"]


class Tensor(Struct, frozen=True, omit_defaults=True):
    name: str  # at the edge's source
    datatype: str = ""  # empty, and with no shape, if no model declares it
    shape: tuple[int, ...] | None = None
    renamed: str = ""  # at the target, if that differs
    alias: str = ""  # an ensemble's own name for it, if that is neither


class Node(Struct, frozen=True, omit_defaults=True):
    kind: Kind
    label: str
    model: str = ""  # of a "model" or a "feed"
    version: int = LATEST
    url: str = ""  # without its credentials and its query
    group: str = ""  # the InferenceGraph's node that it is in
    join: Join = "inner"
    triggers_join: Join = "inner"
    batch_rows: int = 0  # a pipeline's `batch.size`
    is_hard: bool = False  # an InferenceGraph's `dependency`
    maps_predictions: bool = False
    note: str = ""  # the unusual ones of those settings, in words
    place: int | None = None  # a step's index among the nodes of the IR that is running

    @property
    def is_step(self) -> bool:
        return self.kind in ("model", "remote")


class Edge(Struct, frozen=True, omit_defaults=True):
    source: int  # an index into `Diagram.nodes`
    target: int
    tensors: tuple[Tensor, ...] = ()
    takes_rest: bool = False  # it carries all that its source gives, declared or not
    is_trigger: bool = False  # the target waits for it, but is not sent it
    of_inputs: bool = False  # it carries what its source was sent, not what that answered
    weight: int | None = None
    condition: str = ""
    key: str = ""
    label: str = ""  # those settings, in words


class Diagram(Struct, frozen=True):
    """A node's edges are in the order that its dialect gives them."""

    name: str
    dialect: Dialect
    nodes: list[Node]
    edges: list[Edge]

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1


def begin(name: str, dialect: Dialect) -> Diagram:
    return Diagram(name, dialect, [Node("input", "input")], [])


def note_of(phrases: Mapping[str, bool]) -> str:
    """Lists the phrases that apply."""
    return ", ".join(phrase for phrase, applies in phrases.items() if applies)


def inputs_of(config: ModelConfig) -> tuple[Tensor, ...]:
    return _declared(config.input, config)


def outputs_of(config: ModelConfig) -> tuple[Tensor, ...]:
    return _declared(config.output, config)


def named(name: str, declared: Iterable[Tensor]) -> Tensor:
    return next((one for one in declared if one.name == name), Tensor(name))


def _declared(tensors: Iterable[object], config: ModelConfig) -> tuple[Tensor, ...]:
    described = (tensor_metadata(one, config) for one in tensors)
    return tuple(Tensor(one["name"], one["datatype"], tuple(one["shape"])) for one in described)
