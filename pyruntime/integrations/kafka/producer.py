"""The server's one Kafka producer. It picks partitions, retries, and notices an outage."""

from __future__ import annotations

import asyncio
import logging
import time
import zlib
from collections.abc import Callable

from confluent_kafka import KafkaError, KafkaException

from pyruntime.common.tasks import off_loop, resolve
from pyruntime.integrations.kafka.clients import POLL_S, Clients, ClientThread
from pyruntime.integrations.kafka.records import Record, is_topic_name

log = logging.getLogger("pyruntime")

_PARTITION_COUNT_TTL_S = 60.0
_RETRY_S = 0.5
_ANY_PARTITION = -1
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_INVALID = (KafkaError.INVALID_RECORD, KafkaError.TOPIC_EXCEPTION, KafkaError._INVALID_ARG)
_MISSING = (
    KafkaError._UNKNOWN_TOPIC,
    KafkaError._UNKNOWN_PARTITION,
    KafkaError.UNKNOWN_TOPIC_OR_PART,
)


class UnsendableError(Exception):
    """The record itself is at fault, so a retry would fail too."""


class RecordProducer:
    def __init__(self, clients: Clients, probed_topic: str) -> None:
        """Raises ConfigError."""
        self.is_down = False  # no broker answers
        self.on_down: Callable[[], None] = lambda: None
        self._clients = clients
        self._probed_topic = probed_topic
        self._thread = ClientThread()
        self._client = clients.producer(self._on_error)
        self._partition_counts: dict[str, tuple[int, float]] = {}  # and when each expires
        self._lookups: dict[str, asyncio.Task[int]] = {}
        self._probing = asyncio.create_task(self._probe())
        self._thread.start("kafka-producer", self._report_deliveries)

    async def send(
        self, topic: str, record: Record, any_partition: bool = False, sequence: int | str = 0
    ) -> None:
        """Returns once the record is acknowledged, however late. Raises UnsendableError.

        It goes to the partition that its key names, or else to 0, or with `any_partition` to any.
        The records of one `sequence` all go to the same.
        """
        while True:
            count = await self._partition_count(topic)
            partition = _partition_for(record, count, any_partition, sequence)
            if not (error := await self._produce(topic, record, partition)):
                return
            if error.code() in _TOO_LARGE:
                raise UnsendableError(
                    f"{record.nbytes} bytes are too large for {topic}; raise message.max.bytes "
                    "in --kafka-properties, and the topic's max.message.bytes"
                )
            if error.code() in _INVALID:
                raise UnsendableError(f"cannot produce to {topic}: {error.str()}")
            if error.code() in _MISSING:
                self._partition_counts.pop(topic, None)
            self._clients.warn(topic, f"cannot produce to {topic}, and will retry: {error.str()}")
            await asyncio.sleep(_RETRY_S)

    async def close(self) -> None:
        """Drops what has not been acknowledged."""
        for task in (self._probing, *self._lookups.values()):
            task.cancel()
        await self._thread.stop()

    async def _produce(self, topic: str, record: Record, partition: int) -> KafkaError | None:
        acknowledged: asyncio.Future[KafkaError | None] = asyncio.Future()

        try:
            self._client.produce(
                topic,
                record.value,
                record.key,
                partition,
                on_delivery=lambda error, _: self._thread.post(resolve, acknowledged, error),
                headers=list(record.headers),
            )
        except BufferError:
            return KafkaError(KafkaError._QUEUE_FULL)
        except KafkaException as refusal:
            error: KafkaError = refusal.args[0]
            return error
        return await acknowledged

    async def _partition_count(self, topic: str) -> int:
        """Waits until the topic exists. Raises UnsendableError."""
        known = self._partition_counts.get(topic)
        if topic not in self._lookups and (not known or time.monotonic() > known[1]):
            if not is_topic_name(topic):
                raise UnsendableError(f"{topic!r} cannot be the name of a topic")
            self._lookups[topic] = asyncio.create_task(self._look_up(topic))
        return known[0] if known else await asyncio.shield(self._lookups[topic])

    async def _look_up(self, topic: str) -> int:
        while self.is_down or not (count := await off_loop(self._fetch_count, topic)):
            await asyncio.sleep(_RETRY_S)
        self._partition_counts[topic] = count, time.monotonic() + _PARTITION_COUNT_TTL_S
        del self._lookups[topic]
        return count

    def _fetch_count(self, topic: str) -> int | None:
        """Blocks. None if no broker answers, and zero if the topic is not there yet."""
        try:
            return len(self._clients.partitions_of(self._client, topic))
        except KafkaException as error:
            self._clients.warn("metadata", error)
            return None

    async def _probe(self) -> None:
        while await off_loop(self._fetch_count, self._probed_topic) is None:
            self.is_down = True
            self.on_down()
            await asyncio.sleep(_RETRY_S)
        if self.is_down:
            log.info("Kafka answers again")
        self.is_down = False

    def _start_probe(self) -> None:
        """librdkafka says that all are down also when they have only closed idle connections."""
        if self._probing.done() and not self._thread.stopping.is_set():
            self._probing = asyncio.create_task(self._probe())

    # The rest runs on the thread.

    def _report_deliveries(self) -> None:
        while not self._thread.stopping.is_set():
            try:
                self._client.poll(POLL_S)
            except KafkaException as error:
                self._clients.warn("producer", error)

    def _on_error(self, error: KafkaError) -> None:
        self._clients.log_error(error)
        if error.code() == KafkaError._ALL_BROKERS_DOWN:
            self._thread.post(self._start_probe)


def _partition_for(record: Record, count: int, any_partition: bool, sequence: int | str) -> int:
    if sequence:
        return zlib.crc32(repr(sequence).encode()) % count
    number = record.named_partition
    if any_partition and (number is None or b"." not in (record.key or b"")):
        return _ANY_PARTITION
    return min(number or 0, count - 1)
