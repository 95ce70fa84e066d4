"""With --kafka-steps, reads models' outputs topics and the errors topic for replies to step calls.

It is in no group: a call's state is in this server's memory, so each server must see every reply.
"""

import asyncio
import contextlib
import time
import uuid
from collections import Counter
from collections.abc import Collection, Iterator

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, TopicPartition

from pyruntime.integrations.kafka import records
from pyruntime.integrations.kafka.clients import METADATA_TIMEOUT_S, POLL_S, Clients, ClientThread
from pyruntime.integrations.kafka.records import Record

_RETRY_S = 1.0
_RECOUNT_S = 30.0  # how soon a topic's new partitions are found


class StepReplyReader:
    def __init__(self, clients: Clients, group: str, errors_topic: str) -> None:
        self._clients = clients
        self._group = group
        self._errors_topic = errors_topic
        # Each is set once nothing that is produced to its topic can be missed.
        self._topics = {errors_topic: asyncio.Event()}
        self._awaited: dict[bytes, tuple[str, asyncio.Future[Record]]] = {}  # by call
        self._open_calls: Counter[str] = Counter()  # by topic
        self._topics_changed = True
        self._thread = ClientThread()
        self._thread.start("kafka-replies", self._run)

    def follow(self, topics: Collection[str]) -> None:
        """Reads these topics from now on, and any other on which a call still waits."""
        wanted = {self._errors_topic, *topics, *+self._open_calls}
        self._topics = {topic: self._topics.get(topic) or asyncio.Event() for topic in wanted}
        self._topics_changed = True

    @contextlib.contextmanager
    def expecting(self, topic: str) -> Iterator[tuple[bytes, asyncio.Future[Record]]]:
        """A new value for the header `CALL`, and the first response or error that has it."""
        call = uuid.uuid4().hex.encode()
        self._awaited[call] = topic, asyncio.Future()
        self._open_calls[topic] += 1
        if topic not in self._topics:
            self.follow(self._topics)
        try:
            yield call, self._awaited[call][1]
        finally:
            del self._awaited[call]
            self._open_calls[topic] -= 1

    async def until_reading(self, topic: str) -> None:
        await self._topics[topic].wait()
        await self._topics[self._errors_topic].wait()

    async def close(self) -> None:
        await self._thread.stop()

    def _answer(self, call: bytes, topic: str, record: Record) -> None:
        if call in self._awaited:
            expected, reply = self._awaited[call]
            if topic in (expected, self._errors_topic) and not reply.done():
                reply.set_result(record)

    # The rest runs on the thread.

    def _run(self) -> None:
        consumer = self._clients.consumer(self._group, {"enable.auto.commit": "false"})
        assigned: dict[str, set[int]] = {}
        due = 0.0
        while not self._thread.stopping.is_set():
            try:
                if self._topics_changed or time.monotonic() > due:
                    self._topics_changed = False
                    due = time.monotonic() + METADATA_TIMEOUT_S + _RETRY_S
                    is_complete = self._assign(consumer, assigned)
                    due = time.monotonic() + (_RECOUNT_S if is_complete else _RETRY_S)
                self._read(consumer)
            except KafkaException as error:
                self._clients.warn("replies", "cannot read steps' answers", error)
                self._thread.stopping.wait(POLL_S)
        consumer.close()

    def _read(self, consumer: Consumer) -> None:
        if (message := consumer.poll(POLL_S)) is None:
            return
        if error := message.error():
            self._clients.log_error(error)
        elif (call := (record := Record.of(message)).header(records.CALL)) in self._awaited:
            self._thread.post(self._answer, call, message.topic(), record)

    def _assign(self, consumer: Consumer, assigned: dict[str, set[int]]) -> bool:
        """Whether every topic is being read."""
        topics = self._topics
        for topic in assigned.keys() - topics.keys():
            consumer.incremental_unassign([TopicPartition(topic, n) for n in assigned.pop(topic)])
        for topic, is_read in topics.items():
            found = self._clients.partitions_of(consumer, topic)
            new = [one for one in found if one.partition not in assigned.get(topic, ())]
            for one in new:
                if topic in assigned:  # the partition has just been added
                    one.offset = OFFSET_BEGINNING
                else:  # not OFFSET_END, which is looked up later, perhaps after the first answer
                    _, one.offset = consumer.get_watermark_offsets(one, METADATA_TIMEOUT_S)
            if new:
                consumer.incremental_assign(new)
                assigned.setdefault(topic, set()).update(one.partition for one in new)
            if topic in assigned:
                self._thread.post(is_read.set)
        return assigned.keys() == topics.keys()
