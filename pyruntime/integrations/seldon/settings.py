"""What all of a server's pipelines share: their limits, and where their results go."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pyruntime._core import Packet
    from pyruntime.graphs.ir import Outcome
    from pyruntime.integrations.seldon.pipeline import Pipeline
    from pyruntime.integrations.seldon.results import Results


@dataclass
class Settings:
    max_backlog: int
    results: Results | None  # None if none are kept
    has_remote_steps: bool  # steps are called through their models' Kafka topics
    topics: Topics | None = None  # the Kafka plugin sets this before the first load


class Topics(Protocol):
    """What pipelines need of Kafka. With its first arguments bound, each method is a callback."""

    async def call_step(
        self, pipeline: str, step: str, is_side_step: bool, packet: Packet, _: float | None
    ) -> Outcome:
        """Through the model's topics. It yields the response, or `STEP : MESSAGE`."""

    async def publish_step(
        self, pipeline: str, step: str, packet: Packet, _: float | None
    ) -> Outcome:
        """A side step's response or failure."""

    async def publish_result(self, pipeline: Pipeline, packet: Packet, _: float | None) -> Outcome:
        """A fed pipeline's result or failure."""
