"""Keeps the latest results that no caller waits for, of side steps and of fed pipelines."""

from __future__ import annotations

import heapq
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from pyruntime._core import Code, Context, Engine, Packet, Tensor
from pyruntime.graphs.ir import Outcome

if TYPE_CHECKING:
    from pyruntime._core import Value

_RECORD_BYTES = 512  # about what Python takes for a result or a tensor, besides its contents


class _TensorCopy(NamedTuple):
    """It is copied out of the pool, whose memory is for requests."""

    name: str
    datatype: str
    shape: list[int]
    data: bytes
    parameters: dict[str, Value]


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
    tensors: list[_TensorCopy]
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

    def keep(self, pipeline: str, step: str, packet: Packet, _: float | None) -> Outcome:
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
        copies = [
            _TensorCopy(t.name, t.datatype, t.shape, bytes(t.data), t.parameters) for t in tensors
        ]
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
