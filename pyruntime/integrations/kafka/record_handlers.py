"""Runs a consumed record through its pipeline or model, and publishes the result."""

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
from pyruntime.integrations.kafka.records import Record, read_request
from pyruntime.integrations.kafka.result_publisher import Publication, ResultPublisher
from pyruntime.integrations.kafka.subscription import Delivery
from pyruntime.integrations.seldon.pipeline import Pipeline

_ResultEncoder = Callable[[Packet, Encoding], Awaitable[Publication | None]]


class RecordHandlers:
    """A handler returns False if its record must be read again, because a model was unloaded.

    The core retries a record's calls for as long as their failures are transient.
    """

    def __init__(self, engine: Engine, publisher: ResultPublisher) -> None:
        self._engine = engine
        self._publisher = publisher
        # By pipeline or model, the keys and sequences whose records are left for the next server.
        self._postponed: defaultdict[str, set[Hashable]] = defaultdict(set)

    async def for_pipeline(self, pipeline: Pipeline, delivery: Delivery) -> bool:
        labels = delivery.record.for_pipeline(pipeline.name)._replace(value=b"")

        async def encode(answer: Packet, encoding: Encoding) -> Publication | None:
            if not pipeline.output and answer.code is not Code.INVALID_ARGUMENT:
                return None  # its response only says that it has no output
            return await self._publisher.of_pipeline(pipeline, labels, answer, encoding)

        return await self._handle(pipeline.name, delivery, encode, is_pipeline=True)

    async def for_model(self, name: str, delivery: Delivery) -> bool:
        labels = delivery.record.without([records.FAILED_STEP])._replace(value=b"")
        encode = partial(self._publisher.of_model, name, labels)
        return await self._handle(name, delivery, encode)

    async def _handle(
        self, name: str, delivery: Delivery, encode: _ResultEncoder, is_pipeline: bool = False
    ) -> bool:
        if await self._run(name, delivery, encode, is_pipeline):
            return True
        if self._engine.phase is Phase.STOPPING:
            # Reading it again would not help, and would cut the sequences that are still open.
            assert delivery.position is not None
            self._postponed[name].update(delivery.position.keys)
            if not delivery.is_parked:
                delivery.park(0)
            await asyncio.Event().wait()  # until its subscription stops
        return False

    async def _run(
        self, name: str, delivery: Delivery, encode: _ResultEncoder, is_pipeline: bool
    ) -> bool:
        """Returns once the side steps and the fed pipelines have published too."""
        packet, encoding = await self._read(delivery, name if is_pipeline else "")
        assert delivery.position is not None
        if self._postponed and not self._postponed[name].isdisjoint(delivery.position.keys):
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
            publication = await encode(packet, encoding)
            del packet  # a slow broker must not hold its memory in the pool
            if publication:
                await self._publisher.publish(publication)
            del publication
            while tracker.is_busy and not tracker.is_incomplete:
                if not (delivery.is_parked or tracker.is_working):
                    delivery.park(tracker.nbytes)
                changed.clear()
                await changed.wait()
            return not tracker.is_incomplete

    async def _read(self, delivery: Delivery, pipeline: str) -> tuple[Packet, Encoding]:
        """The request or a failure, once the earlier records of its key and sequence have ended."""
        record = delivery.record
        template = Packet(self._engine, record.context())
        async with delivery.reading:
            try:
                _check_pipeline_header(record, pipeline)
                request, encoding = await read_request(template, record)
            except Error as error:
                request = template.replace(code=Code.INVALID_ARGUMENT, message=error.args[1])
                encoding = Encoding.PROTO
            keys: list[Hashable] = [record.key, request.context.sequence_id]
            position = delivery.enqueue(filter(None, keys))
        await position.wait()
        return request, encoding


def _check_pipeline_header(record: Record, pipeline: str) -> None:
    named = [value for name, value in record.headers if name == records.PIPELINE]
    if pipeline and named and pipeline.encode() not in named:
        other = (named[-1] or b"")[:100].decode(errors="replace")
        raise Error(
            Code.INVALID_ARGUMENT,
            f"the record's header '{records.PIPELINE}' names {other!r}; "
            f"on this topic it must be {pipeline!r}, or be left out",
        )
