"""Finds and creates topics. Each function blocks, and raises KafkaException."""

from __future__ import annotations

import logging
from collections.abc import Collection

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.cimpl import NewTopic

from pyruntime.integrations.kafka.clients import METADATA_TIMEOUT_S, Clients, describe

log = logging.getLogger("pyruntime")

_BROKERS_DEFAULT = -1


def partitions_of(clients: Clients, client: Consumer | Producer, topic: str) -> Collection[int]:
    """A missing topic is created. It has none while that is refused, or is not yet known."""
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


def end_of(consumer: Consumer, topic: str, partition: int) -> int:
    return consumer.get_watermark_offsets(TopicPartition(topic, partition), METADATA_TIMEOUT_S)[1]
