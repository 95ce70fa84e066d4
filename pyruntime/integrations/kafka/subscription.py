"""Consumes one topic at least once: a thread reads it, and a task on the loop takes each record."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial

from confluent_kafka import KafkaException

from pyruntime.integrations.kafka.clients import Clients, ClientThread
from pyruntime.integrations.kafka.group_member import AckHandle, GroupMember
from pyruntime.integrations.kafka.offsets import ConsumedTopic
from pyruntime.integrations.kafka.records import Record

log = logging.getLogger("pyruntime")

# By key, the last position in that key's queue. An empty queue has no entry.
KeyQueues = dict[Hashable, "QueuePosition"]

_DRAIN_PAUSE_S = 0.02
_REJOIN_AFTER_S = 1.0
_LEAVING_S = 3.0  # to notice the stop, commit and leave the group, if a broker answers


class QueuePosition:
    """Keeps records, or step calls, that share a key or a sequence in their order of arrival.

    It joins the queues of all its keys at once, so none can deadlock.
    """

    def __init__(self, queues: KeyQueues, keys: Iterable[Hashable]) -> None:
        self._queues = queues
        self.keys = list(keys)
        self._left: asyncio.Event = asyncio.Event()
        self._ahead = [queues[key]._left for key in self.keys if key in queues]
        queues.update(dict.fromkeys(self.keys, self))

    async def wait(self) -> None:
        """Returns when the positions just ahead of it have left."""
        for left in self._ahead:
            await left.wait()

    def leave(self) -> None:
        self._left.set()
        for key in self.keys:
            if self._queues.get(key) is self:
                del self._queues[key]


_NOT_QUEUED = QueuePosition({}, ())


@dataclass(slots=True, eq=False)
class Delivery:
    """A record while its handler runs."""

    record: Record
    handles: list[AckHandle]  # one for each time that it has been read meanwhile
    reading: asyncio.Lock  # the topic's; held until `enqueue`, so that decoding keeps the order
    queues: KeyQueues
    position: QueuePosition = _NOT_QUEUED
    is_parked: bool = False
    parked_bytes: int = 0

    def enqueue(self, keys: Iterable[Hashable]) -> None:
        """Later records that share a key wait until this one has ended, or is parked."""
        self.position = QueuePosition(self.queues, keys)

    def park(self, nbytes: int) -> None:
        """It waits in a join or a batch, holding `nbytes`, and must not block later records."""
        self.record = Record(None, ())
        for handle in self.handles:
            handle.park(nbytes)
        self.is_parked, self.parked_bytes = True, nbytes
        self.position.leave()

    def add_handle(self, handle: AckHandle) -> None:
        self.handles.append(handle)
        if self.is_parked:
            handle.park(self.parked_bytes)


# Returns whether the record is finished. If not, it stays uncommitted, and is read again.
Handler = Callable[[Delivery], Awaitable[bool]]


class ReadHistory:
    """Which records of a partition this server has finished, whether committed or not.

    It outlasts rebalances, since a record that ran twice would advance its sequence twice.
    """

    def __init__(self) -> None:
        self.unfinished: dict[int, Delivery] = {}  # by offset, the latest delivery of each
        self._read = range(0)
        self._newest_ms = -1

    def is_repeat(self, offset: int, timestamp_ms: int) -> bool:
        """Notes a record, and tells whether it has been read before."""
        if offset in self._read and timestamp_ms <= self._newest_ms:
            return True
        if offset < self._read.stop:  # the log was truncated, or the group's offset moved back
            self.unfinished.clear()
            self._read = range(0)
        self._read = range(self._read.start if self._read else offset, offset + 1)
        self._newest_ms = max(self._newest_ms, timestamp_ms)
        return False


class Subscription:
    def __init__(
        self, clients: Clients, source: ConsumedTopic, handler: Handler, grace_s: float
    ) -> None:
        """`grace_s` is how long it waits for its records before it joins the group again."""
        self._clients = clients
        self._source = source
        self._handler = handler
        self._grace_s = grace_s
        self._tasks: dict[Delivery, asyncio.Future[bool]] = {}
        self._histories: defaultdict[int, ReadHistory] = defaultdict(ReadHistory)
        self._reading = asyncio.Lock()
        self._queues: KeyQueues = {}
        self._rewound: GroupMember | None = None
        self._thread = ClientThread()
        self._thread.start("kafka-consumer", self._run)

    async def stop(self, grace_s: float) -> None:
        """Reads no more, and commits what finishes in time. Another server reads the rest."""
        self._thread.stopping.set()
        try:
            deadline = time.monotonic() + grace_s
            while time.monotonic() < deadline and not all(one.is_parked for one in self._tasks):
                await asyncio.sleep(_DRAIN_PAUSE_S)
        finally:
            self._cancel_all()
        if not await self._thread.stop(min(grace_s, _LEAVING_S)):
            log.warning("Kafka: the last offsets of %s may not be committed", self._source.topic)

    def _start(self, batch: list[tuple[AckHandle, Record]]) -> None:
        for handle, record in batch:
            if self._thread.stopping.is_set() or handle.member is self._rewound:
                handle.acknowledge(is_done=False)
                continue
            history = self._histories[handle.partition]
            if history.is_repeat(handle.offset, handle.timestamp_ms):
                earlier = history.unfinished.get(handle.offset)
                if earlier is None:
                    handle.acknowledge(is_done=True)
                    continue
                if earlier in self._tasks:
                    earlier.add_handle(handle)
                    continue
            delivery = Delivery(record, [handle], self._reading, self._queues)
            history.unfinished[handle.offset] = delivery
            self._tasks[delivery] = task = asyncio.ensure_future(self._handler(delivery))
            task.add_done_callback(partial(self._on_end, delivery))

    def _on_end(self, delivery: Delivery, task: asyncio.Future[bool]) -> None:
        del self._tasks[delivery]
        last = delivery.handles[-1]
        error = None if task.cancelled() else task.exception()
        if error:
            topic = self._source.topic
            log.error("a record of %s failed, and will be read again", topic, exc_info=error)
        is_done = not task.cancelled() and not error and task.result()
        if not is_done and not task.cancelled():  # the records behind it must not overtake it
            self._rewound = last.member
            self._cancel_all()
        unfinished = self._histories[last.partition].unfinished
        if is_done and unfinished.get(last.offset) is delivery:
            del unfinished[last.offset]
        delivery.record = Record(None, ())  # the history may keep the delivery
        delivery.position.leave()
        for handle in delivery.handles:
            handle.acknowledge(is_done)

    def _cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _run(self) -> None:
        """On the thread."""
        topic = self._source.topic
        while not self._thread.stopping.is_set():
            try:
                self._join_and_consume()
            except KafkaException as error:
                self._clients.warn(topic, f"cannot consume {topic}", error)
            self._thread.stopping.wait(_REJOIN_AFTER_S)

    def _join_and_consume(self) -> None:
        consumer = self._clients.consumer(self._source.group, {"enable.auto.commit": "true"})
        with contextlib.closing(consumer):  # which commits what is stored
            if not self._source.prepare(self._clients, consumer):
                return
            dispatch = partial(self._thread.post, self._start)
            member = GroupMember(self._clients, consumer, self._source, dispatch)
            try:
                while not (self._thread.stopping.is_set() or member.must_rewind):
                    member.poll()
            finally:
                member.leave(self._grace_s)
