"""What the server and a starting worker say to each other: one line of JSON each.

The server sends a `Start`, then the configuration twice at most: with `complete` for the backend to
fill in, and with `load`. Each gets one `Reply`. Requests then travel on the worker's channel.
"""

from __future__ import annotations

import json
from typing import Any, Literal, TypedDict


class Start(TypedDict):
    backend: str  # "module:Class"
    model_name: str
    version: int
    model_folder: str
    instance_name: str


class Order(TypedDict):
    action: Literal["complete", "load"]
    config: dict[str, Any]


class Reply(TypedDict, total=False):
    config: dict[str, Any]
    error: str


def encode(message: Start | Order | Reply) -> bytes:
    return json.dumps(message).encode() + b"\n"
