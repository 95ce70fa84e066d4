"""What must be in place before a topic is consumed: its topics, and a new group's first offsets."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

from confluent_kafka import Consumer, TopicPartition

from pyruntime.integrations.kafka.admin import end_of, partitions_of
from pyruntime.integrations.kafka.clients import METADATA_TIMEOUT_S, Clients

log = logging.getLogger("pyruntime")


class Source(NamedTuple):
    topic: str
    result_topics: Sequence[str]
    witness: str = ""  # of a pipeline: the result topic that shows whether it has been served


def prepare(clients: Clients, consumer: Consumer, source: Source, group: str) -> bool:
    """Whether the topic is there. Raises KafkaException."""
    results = {topic: partitions_of(clients, consumer, topic) for topic in source.result_topics}
    numbers = partitions_of(clients, consumer, source.topic)
    partitions = [TopicPartition(source.topic, n) for n in numbers]
    if not partitions:
        return False
    if any(one.offset >= 0 for one in consumer.committed(partitions, METADATA_TIMEOUT_S)):
        return True
    skips = clients.skips_old_records
    if skips is None:
        # Seldon starts a model at `earliest` and a pipeline at `latest`, which keeps a new group
        # from answering old requests again. Where none has had an answer, that cannot happen.
        skips = any(end_of(consumer, source.witness, n) for n in results.get(source.witness, ()))
    _commit_start(consumer, partitions, clients.started if skips else None)
    if skips:
        log.info(
            "the new group %s skips the records from before this server started; "
            "a new group with auto.offset.reset=earliest reads them",
            group,
        )
    return True


def start_uncommitted(clients: Clients, consumer: Consumer, assigned: list[TopicPartition]) -> None:
    """Applies `latest` to the partitions that an existing group has no offset for.

    It waits for the assignment because a group that has members takes commits only from them.
    """
    if clients.skips_old_records and assigned:
        offsets = consumer.committed(assigned, METADATA_TIMEOUT_S)
        if missing := [one for one in offsets if one.offset < 0 and not one.error]:
            _commit_start(consumer, missing, clients.started)


def _commit_start(
    consumer: Consumer, partitions: list[TopicPartition], since: float | None
) -> None:
    """At the first records since that Unix time, if one is given.

    It is committed at once, or a server that died early would leave a group that is still new.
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
