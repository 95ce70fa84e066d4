"""What is done with a record from a pipeline's or a model's inputs topic."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from functools import partial

from pyruntime._core import Code, CompletionTracker, Engine, Error, Packet, Phase
from pyruntime.graphs import calls
from pyruntime.graphs.codecs import Encoding
from pyruntime.integrations.kafka import records
from pyruntime.integrations.kafka.payloads import read_request
from pyruntime.integrations.kafka.publisher import Publisher, Report
from pyruntime.integrations.kafka.records import Record
from pyruntime.integrations.kafka.subscription import Delivery
from pyruntime.integrations.seldon.pipeline import Pipeline

_Writer = Callable[[Packet, Encoding], Awaitable[Report | None]]


class Handlers:
    """Each returns False if its record must be read again: what it needed has been unloaded.

    The core tries a record's calls again for as long as they fail for a passing reason.
    """

    def __init__(self, engine: Engine, publisher: Publisher) -> None:
        self._engine = engine
        self._publisher = publisher
        # By pipeline or model, the keys and sequences whose records are left for the next server.
        self._postponed: defaultdict[str, set[Hashable]] = defaultdict(set)

    async def for_pipeline(self, pipeline: Pipeline, delivery: Delivery) -> bool:
        like = delivery.record.within(pipeline.name)._replace(value=b"")

        async def report(answer: Packet, encoding: Encoding) -> Report | None:
            if not pipeline.output and answer.code is not Code.INVALID_ARGUMENT:
                return None  # its answer only says that there is none
            return await self._publisher.of_pipeline(pipeline, like, answer, encoding)

        return await self._handle(pipeline.name, delivery, report, is_pipeline=True)

    async def for_model(self, name: str, delivery: Delivery) -> bool:
        like = delivery.record.without([records.FAILED_STEP])._replace(value=b"")
        report = partial(self._publisher.of_model, name, like)
        return await self._handle(name, delivery, report)

    async def _handle(
        self, name: str, delivery: Delivery, write: _Writer, is_pipeline: bool = False
    ) -> bool:
        if await self._run(name, delivery, write, is_pipeline):
            return True
        if self._engine.phase is Phase.STOPPING:
            # Reading it again would not help, and would cut the sequences that are still open.
            assert delivery.place is not None
            self._postponed[name].update(delivery.place.names)
            if not delivery.is_aside:
                delivery.set_aside(0)
            await asyncio.Event().wait()  # until its subscription stops
        return False

    async def _run(self, name: str, delivery: Delivery, write: _Writer, is_pipeline: bool) -> bool:
        """Returns once the side steps and the fed pipelines have published too."""
        packet, encoding = await self._read(delivery, name if is_pipeline else "")
        assert delivery.place is not None
        if self._postponed and not self._postponed[name].isdisjoint(delivery.place.names):
            return False
        changed = asyncio.Event()
        tracker = CompletionTracker(self._engine, "Kafka: records", changed.set)
        with contextlib.closing(tracker):
            if packet.code is Code.OK:
                packet = packet.replace(context=packet.context.replace(tracker=tracker))
                try:
                    packet = await calls.call(name, "", packet)
                except Error:  # it is unloaded, or takes no such request while the server stops
                    return False
                if tracker.is_incomplete:
                    return False
            report = await write(packet, encoding)
            del packet  # its room in the pool is not kept for a slow broker
            if report:
                await self._publisher.publish(report)
            del report
            while tracker.is_busy and not tracker.is_incomplete:
                if not (delivery.is_aside or tracker.is_working):
                    delivery.set_aside(tracker.nbytes)
                changed.clear()
                await changed.wait()
            return not tracker.is_incomplete

    async def _read(self, delivery: Delivery, pipeline: str) -> tuple[Packet, Encoding]:
        """The request or its fault, once the earlier records of its key and sequence have ended."""
        record = delivery.record
        like = Packet(self._engine, record.context())
        async with delivery.reading:
            try:
                _check_addressee(record, pipeline)
                request, encoding = await read_request(like, record)
            except Error as error:
                request = like.replace(code=Code.INVALID_ARGUMENT, message=error.args[1])
                encoding = Encoding.PROTO
            names: list[Hashable] = [record.key, request.context.sequence_id]
            place = delivery.line_up(filter(None, names))
        await place.turn()
        return request, encoding


def _check_addressee(record: Record, pipeline: str) -> None:
    named = [value for name, value in record.headers if name == records.PIPELINE]
    if pipeline and named and pipeline.encode() not in named:
        other = (named[-1] or b"")[:100].decode(errors="replace")
        raise Error(
            Code.INVALID_ARGUMENT,
            f"the record's header '{records.PIPELINE}' names {other!r}; "
            f"on this topic it must be {pipeline!r}, or be left out",
        )
