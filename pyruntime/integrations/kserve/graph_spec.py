"""An InferenceGraph's spec, once `graph_manifest.py` has read and validated it."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass

from pyruntime.graphs.manifest_document import Part
from pyruntime.integrations.kserve.conditions import Condition

PLATFORM = "kserve_inference_graph"
ROOT = "root"


class RouterType(enum.Enum):
    SEQUENCE = "Sequence"
    SPLITTER = "Splitter"
    ENSEMBLE = "Ensemble"
    SWITCH = "Switch"


@dataclass(frozen=True, kw_only=True)
class Step:
    """It has one of `node`, `model` and `url`, and the others are empty."""

    part: Part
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
