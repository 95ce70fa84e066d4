"""The graph IR. Ensembles and manifests compile to it, and the core's GraphScheduler runs it.

Edges carry packets (`_core.Packet`). A node fires when its join is met: it merges what its edges
hold, acts on that, and yields a packet on one of its ports, which is 0 unless it says otherwise.
csrc/bindings/graphs.cpp reads these classes and their fields by name.
"""

import enum
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass, field

from pyruntime._core import GraphScheduler, Packet

LATEST = -1


class Join(enum.Enum):
    """Tensors are merged edge by edge. All else comes from the first edge that is no trigger."""

    INNER = "inner"  # all its edges; what has waited out the window is dropped
    OUTER = "outer"  # all, or those that came once the window ends or no more can come
    ANY = "any"  # each arrival by itself


@dataclass(frozen=True, kw_only=True)
class Node:
    label: str = ""  # names the step in errors
    join: Join = Join.INNER
    window_us: int = 0  # how long the join waits; zero is no limit
    # If set, the labels `node` and `step` under which the metrics count its firings.
    metric: tuple[str, str] | None = None
    # The rest are for steps, which are CallNodes and CallbackNodes.
    # If set, the step's outputs become the graph's, with this before their names. It is asked for
    # those that the graph's caller asks for, since a model may give some only on request.
    output_prefix: str | None = None
    # The step holds its calls, across requests, until their first tensors have this many rows or
    # the window ends. csrc/graph/step_batcher.h says who gets the result. Zero is no batching.
    batch_rows: int = 0
    batch_window_us: int = 0


class InputNode(Node):
    """Yields the request. It is node 0, and no other."""


class EntryNode(Node):
    """Yields what another graph feeds it. It waits while that may come, or `window_us`."""


class PassNode(Node):
    """Yields what arrives."""


class OnError(enum.Enum):
    """What a CallNode does when its model fails."""

    END = enum.auto()  # the request fails, with a message that names the graph and the step
    YIELD = enum.auto()  # a packet that has the model's code and message
    BLAME = enum.auto()  # a packet that has Code.STEP_FAILED and "LABEL : MESSAGE"


@dataclass(frozen=True)
class CallNode(Node):
    """Sends what arrives to a model, and yields the response.

    If both the graph and the model take packets, the model gets the whole packet, and otherwise
    only its tensors. The response keeps the context and `is_v1` of what was sent.
    """

    label: str = field()
    model: str
    version: int = LATEST
    outputs: tuple[str, ...] = ()  # empty: those that the packet asks for, or else all
    _: KW_ONLY
    on_error: OnError = OnError.END
    # A sole tensor goes to a sole input, whatever its name, and of a response only the tensors
    # that the model takes are sent.
    matches_inputs: bool = False
    # The parameters of the response that arrives are laid over the request's, and the request's
    # `content_type`, which was about other tensors, is left out.
    carries_parameters: bool = False
    # A call that takes longer is cancelled, and its failure goes out of port 1. Zero is no limit.
    timeout_us: int = 0


class When(enum.Enum):
    """When a callback runs. At other times the packet goes out of port 0, with no Python."""

    ALWAYS = enum.auto()
    UNLESS_PLAIN = enum.auto()  # see `Packet.is_plain`
    FOR_TENSOR_CALLER = enum.auto()  # it is not plain, has not failed, and the caller sent tensors


Outcome = tuple[int, Packet]  # a port, and what to yield on it
Callback = Callable[..., Outcome | Awaitable[Outcome]]  # takes the packet that arrives


@dataclass(frozen=True, kw_only=True)
class CallbackNode(Node):
    """Runs Python on the event loop. It is cancelled with its request, which an exception ends."""

    callback: Callback
    when: When = When.ALWAYS
    is_timed: bool = False  # it also takes the seconds left to the client's deadline, or None


@dataclass(frozen=True, kw_only=True)
class SplitNode(Node):
    """Yields what arrives on a port that is drawn by weight."""

    weights: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class CollectNode(Node):
    """Yields one packet whose parts are what its edges bring, which may have failed.

    If a `hard` one failed, it yields the first such instead, once those before it have come.
    """

    keys: tuple[str, ...]  # one for each edge, in order
    hard: tuple[bool, ...]


class OutputNode(Node):
    """Answers the caller with what arrives, which may be a failure. The first to fire does."""


class Only(enum.Enum):
    """Which packets an edge carries."""

    SUCCESS = enum.auto()
    FAILURE = enum.auto()
    EITHER = enum.auto()


class Hold(enum.Enum):
    """What an edge does with the packets that wait for a join."""

    EACH = enum.auto()  # keeps them all, and each is used once, in order
    LATEST = enum.auto()  # keeps the newest, so that a cycle's rounds do not mix
    LASTING = enum.auto()  # uses it every time; its node must have an edge of another kind


@dataclass(frozen=True)
class Edge:
    source: int
    target: int
    tensors: tuple[tuple[str, str], ...] = ()  # names at the source, and at the target
    takes_rest: bool = False  # the other tensors too, as they are named, and a packet's parts
    port: int = 0
    only: Only = Only.SUCCESS
    needs_tensor: bool = False  # it delivers nothing unless it has a tensor to carry
    is_trigger: bool = False  # its arrival counts, but it brings nothing
    hold: Hold = Hold.EACH


@dataclass(frozen=True)
class Graph:
    """If no OutputNode can fire any more, the caller is told at once which step went quiet."""

    kind: str  # the dialect's word for a graph, for errors: "ensemble"
    nodes: tuple[Node, ...]
    edges: tuple[Edge, ...]  # a cycle passes through a step, and needs `max_visits`
    max_calls_per_step: int = 0  # at a time, across requests; zero is any number
    is_schemaless: bool = False  # it takes any tensors, and always runs every step
    takes_packets: bool = False  # see `_core.Model`
    reads_headers: bool = False
    admits_header: Callable[[bytes], bool] | None = None  # by its name; the frontend drops the rest
    max_visits: int = 0  # to one step by one request; zero is any number
    # If not zero, steps go on after the answer. With this many such requests, it refuses new ones.
    max_backlog: int = 0
    # The feeders that its callbacks feed. Their backlogs count as its own.
    feeds: tuple[GraphScheduler, ...] = ()
    # Its entries join only what comes of one request. If this is not zero, they also join Kafka
    # records that have one key and come within this time.
    key_window_us: int = 0
