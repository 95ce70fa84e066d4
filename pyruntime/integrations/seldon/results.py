"""Where the results go that no caller waits for, of side steps and of fed pipelines: `Results`
keeps the latest in memory, and `Topics` sends them to Kafka.
"""

from __future__ import annotations

import heapq
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from pyruntime._core import Code, Context, Engine, Packet, Tensor
from pyruntime.graphs.ir import Outcome

if TYPE_CHECKING:
    from pyruntime._core import Value
    from pyruntime.integrations.seldon.pipeline import Pipeline

_RECORD_BYTES = 512  # about what Python takes for a result or a tensor, besides its contents


@dataclass
class Settings:
    """What all of a server's pipelines share."""

    max_backlog: int
    results: Results | None  # None if none are kept
    has_remote_steps: bool  # steps are called through their models' Kafka topics
    topics: Topics | None = None  # the Kafka plugin sets this before the first load


class Topics(Protocol):
    """What pipelines need of Kafka. With its first arguments bound, each method is a callback."""

    async def call_step(
        self, pipeline: str, step: str, is_side_step: bool, packet: Packet
    ) -> Outcome:
        """Through the model's topics. It yields the response, or `STEP : MESSAGE`."""

    async def publish_step(self, pipeline: str, step: str, packet: Packet) -> Outcome:
        """A side step's response or failure."""

    async def publish_result(self, pipeline: Pipeline, packet: Packet) -> Outcome:
        """A fed pipeline's result or failure."""


@dataclass(frozen=True, slots=True)
class Result:
    offset: int  # counts up across the server
    step: str  # empty for the pipeline's own result
    time: float
    owner: str  # the `server_id` that may read it; empty if no caller may
    request_id: str  # the header x-request-id
    id: str  # the request's own
    error: str | None
    parameters: dict[str, Value]
    # The arguments of each Tensor. They are copied out of the pool, whose memory is for requests.
    tensors: list[tuple[str, str, list[int], bytes, dict[str, Value]]]
    nbytes: int

    def response(self, engine: Engine) -> Packet:
        tensors = [Tensor(*copy) for copy in self.tensors]
        packet = Packet(engine, Context().replace(id=self.id))
        return packet.replace(model=self.step, parameters=self.parameters, tensors=tensors)


@dataclass
class _Series:
    results: deque[Result] = field(default_factory=deque)
    nbytes: int = 0


class Results:
    """Each step has a series of its own, so that a busy one does not push a rare one's out."""

    def __init__(self, max_count: int, max_bytes: int) -> None:
        self._max_count = max_count  # in a series
        self._max_bytes = max_bytes  # in all
        self._series: defaultdict[tuple[str, str], _Series] = defaultdict(_Series)
        self._nbytes = 0
        self._offsets = itertools.count(1)

    def keep(self, pipeline: str, step: str, packet: Packet) -> Outcome:
        """With the first two arguments bound, a callback."""
        result = self._result(step, packet)
        series = self._series[pipeline, step]
        series.results.append(result)
        series.nbytes += result.nbytes
        self._nbytes += result.nbytes
        if len(series.results) > self._max_count:
            self._drop_oldest(series)
        while self._nbytes > self._max_bytes:
            self._drop_oldest(self._largest_series(sparing=result))
        return 0, packet

    def find(self, pipeline: str, step: str | None, after: int) -> Iterator[Result]:
        """Oldest first. Consume it before the next `await`."""
        chosen = [
            series.results
            for (owner, name), series in self._series.items()
            if owner == pipeline and step in (None, name)
        ]
        for result in heapq.merge(*chosen, key=lambda result: result.offset):
            if result.offset > after:
                yield result

    def _result(self, step: str, packet: Packet) -> Result:
        context, parameters, tensors = packet.context, packet.parameters, packet.tensors
        request_id = dict(context.headers).get(b"x-request-id", b"").decode(errors="replace")
        error = None if packet.code is Code.OK else packet.message
        envelope = _RECORD_BYTES + len(request_id) + len(context.id)
        nbytes = envelope + len(error or "") + _size(parameters) + packet.nbytes
        nbytes += sum(_RECORD_BYTES + len(one.name) + _size(one.parameters) for one in tensors)
        if nbytes > self._max_bytes:
            error = (
                f"the result was not kept: it takes {nbytes} bytes, "
                f"and --pipeline-results-byte-size is {self._max_bytes}"
            )
            parameters, tensors, nbytes = {}, [], envelope + len(error)
        copies = [(t.name, t.datatype, t.shape, bytes(t.data), t.parameters) for t in tensors]
        offset, now = next(self._offsets), time.time()
        owner = "" if context.is_from_shared_batch else context.server_id
        return Result(
            offset, step, now, owner, request_id, context.id, error, parameters, copies, nbytes
        )

    def _largest_series(self, sparing: Result) -> _Series:
        """It prefers a series whose oldest result is not `sparing`."""
        held = (one for one in self._series.values() if one.results)
        return max(held, key=lambda one: (one.results[0] is not sparing, one.nbytes))

    def _drop_oldest(self, series: _Series) -> None:
        nbytes = series.results.popleft().nbytes
        series.nbytes -= nbytes
        self._nbytes -= nbytes


def _size(parameters: dict[str, Value]) -> int:
    return sum(len(key) + len(str(value)) for key, value in parameters.items())
