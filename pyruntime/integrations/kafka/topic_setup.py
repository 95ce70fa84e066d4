"""Creates missing topics, and commits the offsets at which a new consumer group starts.

Every function blocks, and raises KafkaException.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.cimpl import NewTopic

from pyruntime.integrations.kafka.clients import METADATA_TIMEOUT_S, Clients, describe

log = logging.getLogger("pyruntime")

_BROKERS_DEFAULT = -1

Partitions = list[TopicPartition]


def partitions_of(clients: Clients, client: Consumer | Producer, topic: str) -> Partitions:
    """Creates a missing topic. The result is empty until the topic is known to exist."""
    cluster = client.list_topics(topic, METADATA_TIMEOUT_S)
    found = cluster.topics[topic]
    if found.error and found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
        _create(clients, topic, has_controller=cluster.controller_id in cluster.brokers)
        found = client.list_topics(topic, METADATA_TIMEOUT_S).topics[topic]
    elif found.error:
        clients.warn(topic, f"cannot use {topic}: {found.error.str()}")
    return [TopicPartition(topic, number) for number in found.partitions]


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


def end_offset(consumer: Consumer, partition: TopicPartition) -> int:
    return consumer.get_watermark_offsets(partition, METADATA_TIMEOUT_S)[1]


class ConsumedTopic(NamedTuple):
    topic: str
    group: str  # each topic has its own, so that loading a model disturbs no other's consumers
    max_in_flight: int
    result_topics: Sequence[str]
    # Of a pipeline, a topic that is empty if it has never served: its outputs, or if it has no
    # spec.output, its first step's.
    probe_topic: str


def prepare(clients: Clients, consumer: Consumer, source: ConsumedTopic) -> bool:
    """Call it before consuming. Returns whether the topic exists."""
    results = {topic: partitions_of(clients, consumer, topic) for topic in source.result_topics}
    partitions = partitions_of(clients, consumer, source.topic)
    if not partitions:
        return False
    if any(one.offset >= 0 for one in consumer.committed(partitions, METADATA_TIMEOUT_S)):
        return True
    skips = clients.skips_old_records
    if skips is None:
        # Seldon starts a model at `earliest` and a pipeline at `latest`, which keeps a new group
        # from answering old requests again. Where none has had an answer, that cannot happen.
        skips = any(end_offset(consumer, one) for one in results.get(source.probe_topic, ()))
    _commit_start(consumer, partitions, clients.started if skips else None)
    if skips:
        log.info(
            "the new group %s skips the records from before this server started; "
            "a new group with auto.offset.reset=earliest reads them",
            source.group,
        )
    return True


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
