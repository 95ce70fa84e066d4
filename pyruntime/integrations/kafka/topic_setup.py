"""Creates missing topics, and commits the offsets at which a new consumer group starts.

Every function blocks, and raises KafkaException.
"""

from __future__ import annotations

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.cimpl import NewTopic

from pyruntime.integrations.kafka.clients import METADATA_TIMEOUT_S, Clients, describe

log = logging.getLogger("pyruntime")

_BROKERS_DEFAULT = -1


def partitions_of(clients: Clients, client: Consumer | Producer, topic: str) -> Collection[int]:
    """Creates a missing topic. The result is empty until the topic is known to exist."""
    cluster = client.list_topics(topic, METADATA_TIMEOUT_S)
    found = cluster.topics[topic]
    if found.error and found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
        _create(clients, topic, has_controller=cluster.controller_id in cluster.brokers)
        found = client.list_topics(topic, METADATA_TIMEOUT_S).topics[topic]
    elif found.error:
        clients.warn(topic, f"cannot use {topic}: {found.error.str()}")
    return list(found.partitions)


def _create(clients: Clients, topic: str, has_controller: bool) -> None:
    admin = clients.admin()
    if not has_controller:  # such a cluster creates a topic only on its first use
        admin.list_topics(topic, METADATA_TIMEOUT_S)
        return
    config = {"max.message.bytes": clients.max_record_bytes}
    new = NewTopic(topic, _BROKERS_DEFAULT, _BROKERS_DEFAULT, config=config)
    try:
        admin.create_topics([new], request_timeout=3 * METADATA_TIMEOUT_S)[topic].result()
        log.info("created the topic %s", topic)
    except KafkaException as error:
        if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
            clients.warn(topic, f"cannot create {topic}, and will retry: {describe(error)}")


def end_offset(consumer: Consumer, topic: str, partition: int) -> int:
    return consumer.get_watermark_offsets(TopicPartition(topic, partition), METADATA_TIMEOUT_S)[1]


class ConsumedTopic(NamedTuple):
    topic: str
    result_topics: Sequence[str]
    probe_topic: str = ""  # of a pipeline: a result topic, which is empty if it never served


def prepare(clients: Clients, consumer: Consumer, source: ConsumedTopic, group: str) -> bool:
    """Call it before consuming. Returns whether the topic exists."""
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
        probed = source.probe_topic
        skips = any(end_offset(consumer, probed, n) for n in results.get(probed, ()))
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
