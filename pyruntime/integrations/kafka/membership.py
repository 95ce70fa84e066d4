"""One stay in a consumer group. All of it runs on the consumer's thread."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaException, Message, TopicPartition

from pyruntime.integrations.kafka.clients import Clients
from pyruntime.integrations.kafka.progress import Progress
from pyruntime.integrations.kafka.records import Record
from pyruntime.integrations.kafka.start import start_uncommitted
from pyruntime.integrations.kafka.threads import POLL_S

_MAX_BYTES_IN_FLIGHT = 64 << 20
_MAX_BYTES_ASIDE = 256 << 20
_TASK_BYTES = 4096  # about what a record takes while it is set aside, besides its tensors
_MAX_BATCH = 64
# Pausing throws away what was fetched ahead, so a short wait for room does without it.
_PAUSE_AFTER_S = 1.0
_HANDOVER_S = 3.0  # for records to finish when their partition goes to another server


class Ticket(NamedTuple):
    """A record that the loop has, and must hand back."""

    partition: int
    offset: int
    timestamp_ms: int
    nbytes: int
    progress: Progress
    membership: Membership

    def hand_back(self, is_done: bool) -> None:
        self.membership.returns.put(_Return(self, is_done))

    def set_aside(self, nbytes: int) -> None:
        """Before `hand_back`, and once at most. It makes room for another record."""
        self.membership.returns.put(_Return(self, False, nbytes + _TASK_BYTES))


class _Return(NamedTuple):
    ticket: Ticket
    is_done: bool
    bytes_aside: int = 0  # if any, the record is only set aside


Batch = list[tuple[Ticket, Record]]


class Membership:
    def __init__(
        self,
        clients: Clients,
        consumer: Consumer,
        topic: str,
        max_in_flight: int,
        hand_over: Callable[[Batch], None],
    ) -> None:
        self.must_rewind = False  # a record was left undone, and only a new stay reads it again
        self.returns: queue.SimpleQueue[_Return] = queue.SimpleQueue()
        self._clients = clients
        self._consumer = consumer
        self._topic = topic
        self._max_in_flight = max_in_flight
        self._hand_over = hand_over
        self._progress: dict[int, Progress] = {}
        self._batch: Batch = []
        self._in_flight = 0
        self._bytes_in_flight = 0
        self._aside: dict[Ticket, int] = {}  # and their bytes
        self._bytes_aside = 0
        self._paused: list[TopicPartition] = []
        self._is_leaving = False
        consumer.subscribe(
            [topic], on_assign=self._on_assign, on_revoke=self._on_revoke, on_lost=self._on_lost
        )

    def advance(self) -> None:
        """Waits, for a second at most, for records or for room. Raises KafkaException."""
        self._take_returns(_PAUSE_AFTER_S if self._is_full() else 0)
        if self._is_full():
            self._paused = self._consumer.assignment()
            self._consumer.pause(self._paused)
            if self._bytes_aside >= _MAX_BYTES_ASIDE:
                waiting = f"{len(self._aside)} of its records wait in joins or batches"
                self._clients.warn(self._topic, f"{self._topic} is paused, because {waiting}")
        elif not self._is_full(share=0.5):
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
        self._await_returns(grace_s, lambda: self._in_flight + len(self._aside))
        self._is_leaving = True

    def _is_full(self, share: float = 1) -> bool:
        return (
            self._in_flight >= share * self._max_in_flight
            or self._bytes_in_flight >= share * _MAX_BYTES_IN_FLIGHT
            or self._bytes_aside >= _MAX_BYTES_ASIDE
        )

    def _admit(self, message: Message) -> None:
        if error := message.error():
            if error.fatal():
                raise KafkaException(error)
            self._clients.complain(error)
            return
        partition, offset = message.partition(), message.offset()
        assert partition is not None and offset is not None
        progress = self._progress.get(partition)
        if progress is None or not progress.begin(offset):
            progress = self._progress[partition] = Progress()
            progress.begin(offset)
        record = Record.of(message)
        ticket = Ticket(partition, offset, message.timestamp()[1], record.nbytes, progress, self)
        self._in_flight += 1
        self._bytes_in_flight += ticket.nbytes
        self._batch.append((ticket, record))

    def _flush(self) -> None:
        if batch := self._batch:
            self._batch = []
            self._hand_over(batch)

    def _take_returns(self, timeout_s: float) -> None:
        advanced = {}
        with contextlib.suppress(queue.Empty):
            while True:
                ticket, is_done, bytes_aside = self.returns.get(timeout=timeout_s)
                timeout_s = 0
                if ticket in self._aside:
                    self._bytes_aside -= self._aside.pop(ticket)
                else:
                    self._in_flight -= 1
                    self._bytes_in_flight -= ticket.nbytes
                if bytes_aside:
                    self._aside[ticket] = bytes_aside
                    self._bytes_aside += bytes_aside
                elif not is_done:
                    self.must_rewind = True
                elif self._progress.get(ticket.partition) is ticket.progress:
                    ticket.progress.finish(ticket.offset)
                    advanced[ticket.partition] = ticket.progress
        offsets = [TopicPartition(self._topic, n, one.committable) for n, one in advanced.items()]
        if offsets:
            with contextlib.suppress(KafkaException):  # the partitions are no longer ours
                self._consumer.store_offsets(offsets=offsets)

    def _await_returns(self, timeout_s: float, awaited: Callable[[], int]) -> None:
        deadline = time.monotonic() + timeout_s
        self._take_returns(0)
        while awaited() and (left_s := deadline - time.monotonic()) > 0:
            self._take_returns(left_s)

    def _resume(self) -> None:
        if self._paused:
            self._consumer.resume(self._paused)
            self._paused = []

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        start_uncommitted(self._clients, consumer, partitions)

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        """librdkafka commits the stored offsets when this returns."""
        if not self._is_leaving:
            self._flush()
            self._await_returns(_HANDOVER_S, lambda: self._in_flight)
            self._on_lost(consumer, partitions)

    def _on_lost(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        for one in partitions:
            self._progress.pop(one.partition, None)
        if not self._is_leaving:
            self._resume()  # or a partition that came back would still be paused
