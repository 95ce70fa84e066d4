"""Polls one topic as a member of a consumer group, and commits the records that have finished.

It runs on a subscription's thread, where it blocks, and may raise KafkaException. The event loop
reaches it only through an `AckHandle`.
"""

from __future__ import annotations

import contextlib
import logging
import queue
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaException, Message, TopicPartition

from pyruntime.integrations.kafka.clients import POLL_S, Clients
from pyruntime.integrations.kafka.offsets import (
    ConsumedTopic,
    OffsetTracker,
    Partitions,
    start_uncommitted,
)
from pyruntime.integrations.kafka.records import Record

log = logging.getLogger("pyruntime")

_MAX_BYTES_IN_FLIGHT = 64 << 20
_MAX_PARKED_BYTES = 256 << 20
_TASK_BYTES = 4096  # about what a record takes while it is parked, besides its tensors
_MAX_BATCH = 64
# Pausing discards prefetched records, so a consumer that is only briefly full does not pause.
_PAUSE_AFTER_S = 1.0
_HANDOVER_S = 3.0  # for records to finish when their partition goes to another server


class AckHandle(NamedTuple):
    """Goes to the event loop with each record. The loop must acknowledge it exactly once."""

    partition: int
    offset: int
    timestamp_ms: int
    nbytes: int
    tracker: OffsetTracker
    member: GroupMember

    def acknowledge(self, is_done: bool) -> None:
        self.member.acks.put((self, is_done, 0))

    def park(self, nbytes: int) -> None:
        """Stops counting the record as in flight. Call it at most once, before `acknowledge`."""
        self.member.acks.put((self, False, nbytes + _TASK_BYTES))


_Batch = list[tuple[AckHandle, Record]]
_Dispatch = Callable[[_Batch], None]


class GroupMember:
    def __init__(
        self, clients: Clients, consumer: Consumer, source: ConsumedTopic, dispatch: _Dispatch
    ) -> None:
        self.must_rewind = False  # a record is unfinished, and only rejoining reads it again
        # A record, whether it is done, and if it is only being parked, the bytes that it holds.
        self.acks: queue.SimpleQueue[tuple[AckHandle, bool, int]] = queue.SimpleQueue()
        self._clients = clients
        self._consumer = consumer
        self._topic = source.topic
        self._max_in_flight = source.max_in_flight
        self._dispatch = dispatch
        self._trackers: dict[int, OffsetTracker] = {}
        self._batch: _Batch = []
        self._in_flight = 0
        self._bytes_in_flight = 0
        self._parked: dict[AckHandle, int] = {}  # and their bytes
        self._parked_bytes = 0
        self._paused: Partitions = []
        self._is_leaving = False
        on_assign = partial(start_uncommitted, clients)
        consumer.subscribe([source.topic], on_assign, self._on_revoke, self._on_lost)

    def poll(self) -> None:
        """Waits, for a second at most, for records or acknowledgements. Raises KafkaException."""
        self._process_acks(_PAUSE_AFTER_S if self._is_full() else 0)
        if self._is_full():
            self._paused = self._consumer.assignment()
            self._consumer.pause(self._paused)
            if self._parked_bytes >= _MAX_PARKED_BYTES:
                waiting = f"{len(self._parked)} of its records wait in joins or batches"
                self._clients.warn(self._topic, f"{self._topic} is paused, because {waiting}")
        elif not self._is_full(fraction=0.5):
            self._resume()
        # Even a paused consumer polls, or the group would take it for dead.
        timeout_s = 0 if self._is_full() else POLL_S
        try:
            while (message := self._consumer.poll(timeout_s)) is not None:
                self._admit(message)
                timeout_s = 0
                if self._is_full() or self.must_rewind or len(self._batch) >= _MAX_BATCH:
                    break
        finally:
            self._flush()

    def leave(self, grace_s: float) -> None:
        """Stores the offsets of what has finished by then, for the consumer's `close`."""
        self._await_acks(grace_s, lambda: self._in_flight + len(self._parked))
        self._is_leaving = True

    def _is_full(self, fraction: float = 1) -> bool:
        return (
            self._in_flight >= fraction * self._max_in_flight
            or self._bytes_in_flight >= fraction * _MAX_BYTES_IN_FLIGHT
            or self._parked_bytes >= _MAX_PARKED_BYTES
        )

    def _admit(self, message: Message) -> None:
        if error := message.error():
            if error.fatal():
                raise KafkaException(error)
            self._clients.log_error(error)
            return
        partition, offset = message.partition(), message.offset()
        assert partition is not None and offset is not None
        tracker = self._trackers.get(partition)
        if tracker is None or not tracker.begin(offset):
            tracker = self._trackers[partition] = OffsetTracker()
            tracker.begin(offset)
        record = Record.of(message)
        handle = AckHandle(partition, offset, message.timestamp()[1], record.nbytes, tracker, self)
        self._in_flight += 1
        self._bytes_in_flight += handle.nbytes
        self._batch.append((handle, record))

    def _flush(self) -> None:
        if batch := self._batch:
            self._batch = []
            self._dispatch(batch)

    def _process_acks(self, timeout_s: float) -> None:
        advanced = {}
        with contextlib.suppress(queue.Empty):
            while True:
                handle, is_done, parked_bytes = self.acks.get(timeout=timeout_s)
                timeout_s = 0
                if handle in self._parked:
                    self._parked_bytes -= self._parked.pop(handle)
                else:
                    self._in_flight -= 1
                    self._bytes_in_flight -= handle.nbytes
                if parked_bytes:
                    self._parked[handle] = parked_bytes
                    self._parked_bytes += parked_bytes
                elif not is_done:
                    self.must_rewind = True
                elif self._trackers.get(handle.partition) is handle.tracker:
                    handle.tracker.finish(handle.offset)
                    advanced[handle.partition] = handle.tracker
        offsets = [TopicPartition(self._topic, n, one.committable) for n, one in advanced.items()]
        if offsets:
            with contextlib.suppress(KafkaException):  # the partitions are no longer ours
                self._consumer.store_offsets(offsets=offsets)

    def _await_acks(self, timeout_s: float, awaited: Callable[[], int]) -> None:
        deadline = time.monotonic() + timeout_s
        self._process_acks(0)
        while awaited() and (left_s := deadline - time.monotonic()) > 0:
            self._process_acks(left_s)

    def _resume(self) -> None:
        if self._paused:
            self._consumer.resume(self._paused)
            self._paused = []

    def _on_revoke(self, consumer: Consumer, partitions: Partitions) -> None:
        """librdkafka commits the stored offsets when this returns."""
        if not self._is_leaving:
            self._flush()
            self._await_acks(_HANDOVER_S, lambda: self._in_flight)
            self._on_lost(consumer, partitions)

    def _on_lost(self, _: Consumer, partitions: Partitions) -> None:
        for one in partitions:
            self._trackers.pop(one.partition, None)
        if not self._is_leaving:
            self._resume()  # or a partition that came back would still be paused
