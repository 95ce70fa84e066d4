"""Consumes one topic at least once: a thread reads it, and a task on the loop takes each record."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial

from confluent_kafka import KafkaException

from pyruntime.integrations.kafka.clients import Clients, describe
from pyruntime.integrations.kafka.history import History
from pyruntime.integrations.kafka.membership import Batch, Membership, Ticket
from pyruntime.integrations.kafka.order import Lines, Place
from pyruntime.integrations.kafka.records import Record
from pyruntime.integrations.kafka.start import Source, prepare
from pyruntime.integrations.kafka.threads import post, start_thread, wait_for

log = logging.getLogger("pyruntime")

_DRAIN_PAUSE_S = 0.02
_REJOIN_AFTER_S = 1.0
_LEAVING_S = 3.0  # to notice the stop, commit and say goodbye; longer means that no broker answers


@dataclass(slots=True, eq=False)
class Delivery:
    """A record, as its handler has it."""

    record: Record
    tickets: list[Ticket]  # one for each time that it has been read during this run
    reading: asyncio.Lock  # the topic's, to hold until `line_up`, so that none overtakes before it
    lines: Lines
    place: Place | None = None
    is_aside: bool = False
    bytes_aside: int = 0

    def line_up(self, names: Iterable[Hashable]) -> Place:
        """Later records that share a name wait until this one has ended, or is set aside."""
        self.place = Place(self.lines, names)
        return self.place

    def set_aside(self, nbytes: int) -> None:
        """It waits for other records, so it must not keep them out. `nbytes` wait with it."""
        self.record = Record(None, ())
        for ticket in self.tickets:
            ticket.set_aside(nbytes)
        self.is_aside, self.bytes_aside = True, nbytes
        self.leave_line()

    def add_ticket(self, ticket: Ticket) -> None:
        self.tickets.append(ticket)
        if self.is_aside:
            ticket.set_aside(self.bytes_aside)

    def leave_line(self) -> None:
        if self.place:
            self.place.leave()


# Returns whether the record is done with. If not, it stays uncommitted, and is read again.
Handler = Callable[[Delivery], Awaitable[bool]]


class Subscription:
    def __init__(
        self,
        clients: Clients,
        source: Source,
        group: str,
        handle: Handler,
        max_in_flight: int,
        grace_s: float,
    ) -> None:
        """`grace_s` is how long it waits for its records before it joins the group again."""
        self._clients = clients
        self._source = source
        self._group = group
        self._handle = handle
        self._max_in_flight = max_in_flight
        self._grace_s = grace_s
        self._loop = asyncio.get_running_loop()
        self._tasks: dict[Delivery, asyncio.Future[bool]] = {}
        self._histories: defaultdict[int, History[Delivery]] = defaultdict(History)
        self._reading = asyncio.Lock()
        self._lines: Lines = {}
        self._rewound: Membership | None = None
        self._stopping = threading.Event()
        self._ended = start_thread("kafka-consumer", self._run)

    async def stop(self, grace_s: float) -> None:
        """Reads no more, and commits what finishes in time. Another server reads the rest."""
        self._stopping.set()
        try:
            deadline = time.monotonic() + grace_s
            while time.monotonic() < deadline and not all(one.is_aside for one in self._tasks):
                await asyncio.sleep(_DRAIN_PAUSE_S)
        finally:
            self._cancel_all()
        if not await wait_for(self._ended, min(grace_s, _LEAVING_S)):
            log.warning("Kafka: the last offsets of %s may not be committed", self._source.topic)

    def _start(self, batch: Batch) -> None:
        for ticket, record in batch:
            if self._stopping.is_set() or ticket.membership is self._rewound:
                ticket.hand_back(is_done=False)
                continue
            history = self._histories[ticket.partition]
            if history.is_repeat(ticket.offset, ticket.timestamp_ms):
                earlier = history.unfinished.get(ticket.offset)
                if earlier is None:
                    ticket.hand_back(is_done=True)
                    continue
                if earlier in self._tasks:
                    earlier.add_ticket(ticket)
                    continue
            delivery = Delivery(record, [ticket], self._reading, self._lines)
            history.unfinished[ticket.offset] = delivery
            self._tasks[delivery] = task = asyncio.ensure_future(self._handle(delivery))
            task.add_done_callback(partial(self._on_end, delivery))

    def _on_end(self, delivery: Delivery, task: asyncio.Future[bool]) -> None:
        del self._tasks[delivery]
        last = delivery.tickets[-1]
        error = None if task.cancelled() else task.exception()
        if error:
            topic = self._source.topic
            log.error("a record of %s failed, and will be read again", topic, exc_info=error)
        is_done = not task.cancelled() and not error and task.result()
        if not is_done and not task.cancelled():  # the records behind it must not overtake it
            self._rewound = last.membership
            self._cancel_all()
        unfinished = self._histories[last.partition].unfinished
        if is_done and unfinished.get(last.offset) is delivery:
            del unfinished[last.offset]
        delivery.record = Record(None, ())  # the history may keep the delivery
        delivery.leave_line()
        for ticket in delivery.tickets:
            ticket.hand_back(is_done)

    def _cancel_all(self) -> None:
        for task in self._tasks.values():
            task.cancel()

    def _run(self) -> None:
        """On the thread."""
        topic = self._source.topic
        while not self._stopping.is_set():
            try:
                self._stay_in_group()
            except KafkaException as error:
                self._clients.warn(topic, f"cannot consume {topic}: {describe(error)}")
            self._stopping.wait(_REJOIN_AFTER_S)

    def _stay_in_group(self) -> None:
        consumer = self._clients.consumer(self._group, {"enable.auto.commit": "true"})
        with contextlib.closing(consumer):  # which commits what is stored
            if not prepare(self._clients, consumer, self._source, self._group):
                return
            hand_over = partial(post, self._loop, self._start)
            membership = Membership(
                self._clients, consumer, self._source.topic, self._max_in_flight, hand_over
            )
            try:
                while not (self._stopping.is_set() or membership.must_rewind):
                    membership.advance()
            finally:
                membership.leave(self._grace_s)
