"""A consumer group's offsets: where a new group starts, and how far a partition may be committed.

What takes a `Consumer` blocks, and may raise KafkaException.
"""

import logging
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

from confluent_kafka import Consumer, TopicPartition

from pyruntime.integrations.kafka.clients import METADATA_TIMEOUT_S, Clients

log = logging.getLogger("pyruntime")

Partitions = list[TopicPartition]


class ConsumedTopic(NamedTuple):
    topic: str
    group: str  # each topic has its own, so that loading a model disturbs no other's consumers
    max_in_flight: int
    result_topics: Sequence[str]
    # Of a pipeline, a topic that is empty if it has never served: its outputs, or if it has no
    # spec.output, its first step's.
    probe_topic: str

    def prepare(self, clients: Clients, consumer: Consumer) -> bool:
        """Creates missing topics, and commits a new group's start. False if there is no topic."""
        results = {topic: clients.partitions_of(consumer, topic) for topic in self.result_topics}
        partitions = clients.partitions_of(consumer, self.topic)
        if not partitions:
            return False
        if any(one.offset >= 0 for one in consumer.committed(partitions, METADATA_TIMEOUT_S)):
            return True
        skips = clients.skips_old_records
        if skips is None:
            # Seldon starts a model at `earliest` and a pipeline at `latest`, so that a new group
            # answers no old request again. If the outputs topic is empty, none is old: start early.
            probed = results.get(self.probe_topic, ())
            skips = any(consumer.get_watermark_offsets(p, METADATA_TIMEOUT_S)[1] for p in probed)
        _commit_start(consumer, partitions, clients.started if skips else None)
        if skips:
            log.info(
                "the new group %s skips the records from before this server started; "
                "a new group with auto.offset.reset=earliest reads them",
                self.group,
            )
        return True


class OffsetTracker:
    """How far a partition may be committed, while its records finish in any order.

    It lasts for one assignment of the partition.
    """

    def __init__(self) -> None:
        self._open: OrderedDict[int, None] = OrderedDict()
        self._end = 0

    @property
    def committable(self) -> int:
        """The offset of the first record that is not finished."""
        return next(iter(self._open), self._end)

    def begin(self, offset: int) -> bool:
        """False if the offsets have gone back, as after a log's truncation."""
        if offset < self._end:
            return False
        self._open[offset] = None
        self._end = offset + 1
        return True

    def finish(self, offset: int) -> None:
        del self._open[offset]


def start_uncommitted(clients: Clients, consumer: Consumer, assigned: Partitions) -> None:
    """Applies `latest` to the partitions that an existing group has no offset for.

    It waits for the assignment because a group that has members takes commits only from them.
    """
    if clients.skips_old_records and assigned:
        offsets = consumer.committed(assigned, METADATA_TIMEOUT_S)
        if missing := [one for one in offsets if one.offset < 0 and not one.error]:
            _commit_start(consumer, missing, clients.started)


def _commit_start(consumer: Consumer, partitions: Partitions, since: float | None) -> None:
    """Commits the first offsets since that Unix time, or else the earliest.

    This happens at once, or a server that died early would leave a group that is still new.
    """
    starts = []
    for one in partitions:
        start, end = consumer.get_watermark_offsets(one, METADATA_TIMEOUT_S)
        if since is not None:
            asked = TopicPartition(one.topic, one.partition, int(since * 1000))
            [found] = consumer.offsets_for_times([asked], METADATA_TIMEOUT_S)
            start = end if found.offset < 0 else found.offset
        starts.append(TopicPartition(one.topic, one.partition, start))
    consumer.commit(offsets=starts, asynchronous=False)
