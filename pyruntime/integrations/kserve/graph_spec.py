"""An InferenceGraph's spec, and the reading of it from a manifest. That refuses what KServe's
admission webhook would, and what KServe's router would only find during a request.
"""

from __future__ import annotations

import enum
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pyruntime.config.errors import choices
from pyruntime.graphs.manifest_document import Document, Part
from pyruntime.integrations.kserve import SWITCH_ANNOTATION
from pyruntime.integrations.kserve.conditions import Condition

ROOT = "root"

MAX_STEPS = 2000  # with a node's steps counted again for each step that names it
MAX_NESTING = 50

_NAME = "[a-z]([-a-z0-9]*[a-z0-9])?"
_MAX_TIMEOUT_S = 10**9
_POD_FIELDS = (
    *("resources", "affinity", "minReplicas", "maxReplicas", "scaleTarget"),
    *("scaleMetric", "tolerations", "nodeSelector", "nodeName", "serviceAccountName"),
)
_TARGETS = ("nodeName", "serviceName", "serviceUrl")
_STEP_FIELDS = ("name", "data", "mapPredictionsToInstances", "weight", "condition", "dependency")


class RouterType(enum.Enum):
    SEQUENCE = "Sequence"
    SPLITTER = "Splitter"
    ENSEMBLE = "Ensemble"
    SWITCH = "Switch"


@dataclass(frozen=True, kw_only=True)
class Step:
    """It has one of `node`, `model` and `url`, and the others are empty."""

    part: Part
    parent: str  # the node that it is in
    key: str  # in an Ensemble's reply: its name, or else its index
    label: str  # in errors and metrics; no other step of its node has it
    node: str
    model: str
    url: str
    takes_response: bool
    maps_predictions: bool
    weight: int
    condition: Condition | None  # None too where its node would not look at one
    is_hard: bool

    @property
    def where(self) -> str:
        return f"node {self.parent!r}, step {self.label!r}"


@dataclass(frozen=True)
class RouterNode:
    name: str
    router_type: RouterType
    steps: tuple[Step, ...]  # at least one


@dataclass(frozen=True, kw_only=True)
class Timeouts:
    """In seconds. None is no limit."""

    server_read: int | None
    server_write: int | None
    server_idle: int | None
    service_client: int | None


@dataclass(frozen=True)
class Spec:
    nodes: Mapping[str, RouterNode]  # those that a request can reach
    timeouts: Timeouts
    fails_unmatched: bool  # a Switch with no match is a fault, rather than returning its input


def read_spec(document: Document) -> Spec:
    spec, is_graph_json = document.spec, document.is_from_flag
    if not re.fullmatch(_NAME, document.name):
        document.root["metadata"]["name"].refuse(
            "a name has lower-case letters, digits and '-', begins with a letter and does not "
            f"end with '-' ({_NAME})"
        )
    spec.only("nodes", "timeout", "routerTimeouts", *_POD_FIELDS)
    listed = spec["nodes"].required().entries()
    if ROOT not in listed:
        spec["nodes"].refuse(f"root node not found: requests enter at the node named {ROOT!r}")
    nodes = {name: _node(name, part, is_graph_json) for name, part in listed.items()}
    reached = _reachable_nodes(nodes)
    unmatched = document.annotations[SWITCH_ANNOTATION].choice(
        "input", "error", default="error" if is_graph_json else "input"
    )
    return Spec(reached, _timeouts(spec, is_graph_json), unmatched == "error")


def _timeouts(spec: Part, is_graph_json: bool) -> Timeouts:
    """KServe's defaults are for a port that serves nothing else."""
    part = spec["routerTimeouts"].only("serverRead", "serverWrite", "serverIdle", "serviceClient")

    def seconds(field: str, default: int) -> int | None:
        return part[field].integer(default if is_graph_json else 0, high=_MAX_TIMEOUT_S) or None

    whole = (seconds("serverWrite", 60), spec["timeout"].integer(0, high=_MAX_TIMEOUT_S))
    return Timeouts(
        server_read=seconds("serverRead", 60),
        server_write=min(filter(None, whole), default=None),
        server_idle=seconds("serverIdle", 180),
        service_client=seconds("serviceClient", 0),
    )


def _node(name: str, part: Part, is_graph_json: bool) -> RouterNode:
    if part["routes"].is_given:
        part["routes"].refuse("unknown field; KServe's pages show it, but its name is 'steps'")
    part.only("routerType", "steps")
    router_type = RouterType(part["routerType"].choice(*(one.value for one in RouterType)))
    listed = enumerate(part["steps"].elements())
    steps = [_step(name, index, one, router_type, is_graph_json) for index, one in listed]
    if not steps:
        part["steps"].refuse("a node needs at least one step")
    names = set()
    for step in steps:
        named = step.part["name"]
        if named.value and named.value in names:
            named.refuse(f"node {name!r} contains more than one step with name {named.value!r}")
        names.add(named.value)
    total = sum(step.weight for step in steps)
    if router_type is RouterType.SPLITTER and total != 100:
        part["steps"].refuse(f"the weights sum to {total}, but a Splitter's must sum to 100")
    uses = Counter(step.label for step in steps)
    labelled = (
        step if uses[step.label] == 1 else replace(step, label=f"{step.label}#{index}")
        for index, step in enumerate(steps)
    )
    return RouterNode(name, router_type, tuple(labelled))


def _step(
    parent: str, index: int, part: Part, router_type: RouterType, is_graph_json: bool
) -> Step:
    if name := part["name"].text(""):
        part = part.about(f"step {name!r}")
    part.only(*_TARGETS, *_STEP_FIELDS)
    node, service, url = (part[field].text("") for field in _TARGETS)
    model = "" if is_graph_json and url else service  # KServe's controller adds the service's URL
    given = [field for field, value in zip(_TARGETS, (node, model, url), strict=True) if value]
    if len(given) != 1:
        found = " and ".join(given) or "no target"
        part.refuse(f"found {found}, but a step needs exactly one of {', '.join(_TARGETS)}")
    if url:
        _check_url(part["serviceUrl"])
    weight = part["weight"]
    if router_type is RouterType.SPLITTER and not weight.is_given:
        weight.refuse("each step of a Splitter needs a weight")
    is_tested = router_type in (RouterType.SEQUENCE, RouterType.SWITCH)
    return Step(
        part=part,
        parent=parent,
        key=name or str(index),
        label=name or node or service or str(index),
        node=node,
        model=model,
        url=url,
        takes_response=part["data"].text("") == "$response",
        maps_predictions=part["mapPredictionsToInstances"].boolean(False),
        weight=weight.integer(0),
        condition=_condition(part["condition"], is_tested),
        is_hard=part["dependency"].choice("Soft", "Hard", default="Soft") == "Hard",
    )


def _check_url(part: Part) -> None:
    from pyruntime.graphs.remote import service_at

    try:
        service_at(part.text())
    except ValueError as error:
        part.refuse(str(error))


def _condition(part: Part, is_tested: bool) -> Condition | None:
    text = part.text("")
    try:
        return Condition(text) if text and is_tested else None
    except ValueError as error:
        part.refuse(f"the condition is malformed: {error}")


def _reachable_nodes(nodes: Mapping[str, RouterNode]) -> dict[str, RouterNode]:
    """Those that the root leads to. It checks how all of them nest, following each only once."""
    measures: dict[str, tuple[int, int]] = {}  # a node's steps and levels, once it is inlined

    def measure(path: tuple[str, ...]) -> tuple[int, int]:
        if path[-1] not in measures:
            size, levels = 0, 1
            for step in nodes[path[-1]].steps:
                inner_size, inner_levels = follow(step, path) if step.node else (0, 0)
                size, levels = size + 1 + inner_size, max(levels, 1 + inner_levels)
                if levels > MAX_NESTING:
                    step.part.refuse(f"nodes nest more than {MAX_NESTING} deep")
                if size > MAX_STEPS:
                    step.part.refuse(
                        f"the graph has more than {MAX_STEPS} steps, counting a node's each time "
                        "that it is named; make a part of it a graph of its own"
                    )
            measures[path[-1]] = size, levels
        return measures[path[-1]]

    def follow(step: Step, path: tuple[str, ...]) -> tuple[int, int]:
        named = step.part["nodeName"]
        if step.node not in nodes:
            others = set(nodes).difference(path)
            named.refuse(f"there is no node {step.node!r}; {choices(step.node, others)}")
        if step.node in path:
            loop = (*path[path.index(step.node) :], step.node)
            named.refuse(f"nodes name each other in a loop: {' -> '.join(map(repr, loop))}")
        if len(path) == MAX_NESTING:
            named.refuse(f"nodes nest more than {MAX_NESTING} deep")
        return measure((*path, step.node))

    measure((ROOT,))
    reached = {name: node for name, node in nodes.items() if name in measures}
    for name in nodes:
        measure((name,))
    return reached
