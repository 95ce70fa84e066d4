"""What pipelines need of Kafka, in a server that has it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from pyruntime._core import Packet
    from pyruntime.graphs.ir import Outcome
    from pyruntime.integrations.seldon.pipeline import Pipeline


class Topics(Protocol):
    """With the arguments before the packet bound, each method is a callback."""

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
