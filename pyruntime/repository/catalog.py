"""What the repository holds, and the state of each model."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from pyruntime import _core
from pyruntime.config.schema import ModelConfig


class State(enum.Enum):
    LOADING = "LOADING"
    READY = "READY"
    UNAVAILABLE = "UNAVAILABLE"


@dataclass
class Version:
    """One loaded version of a model."""

    config: ModelConfig  # completed and validated
    model: _core.Model
    restarts: int = 0  # workers that died and were replaced


@dataclass
class Entry:
    """One folder of the repository."""

    name: str
    state: State = State.LOADING
    reason: str = ""  # why it is unavailable
    versions: dict[int, Version] = field(default_factory=dict)  # empty unless READY


Catalog = dict[str, Entry]
