"""Makes librdkafka's clients from the flags and the user's file of properties, logs for them, and
runs the threads that poll them.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from confluent_kafka import Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient
from confluent_kafka.cimpl import NewTopic

from pyruntime.common.affinity import unpin
from pyruntime.common.text_files import read_small_text
from pyruntime.config.errors import ConfigError
from pyruntime.options.fields import KafkaOptions

log = logging.getLogger("pyruntime")

POLL_S = 0.25  # how long a thread sleeps in librdkafka before it looks for other work
METADATA_TIMEOUT_S = 3.0
_REPEAT_AFTER_S = 30.0
_BROKERS_DEFAULT = -1


_DEFAULTS = {
    "client.id": "pyruntime",
    "linger.ms": "1",
    # A broker cuts off a client that sends over 100 MiB at once, unless it is set otherwise.
    "message.max.bytes": str(100_000_000),
    "receive.message.max.bytes": str(2**31 - 1),
    # A broker would give the topic its own limit on a record's size, of 1 MiB.
    "allow.auto.create.topics": "false",
    "auto.commit.interval.ms": "1000",
    "queued.max.messages.kbytes": str(16 << 10),
    "fetch.queue.backoff.ms": "50",
}
# At-least-once delivery depends on how the server sets these.
_RESERVED = {
    "auto.commit.enable",
    "delivery.report.only.error",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.partition.eof",
}
_REFUSED = {
    "group.id": "each topic has a group of its own; name them with --kafka-consumer-group",
    "transactional.id": "the server uses no transactions, and delivers at least once",
}
_RESET = "auto.offset.reset"
_SKIPS_OLD_RECORDS = {
    **dict.fromkeys(("earliest", "smallest", "beginning"), False),
    **dict.fromkeys(("latest", "largest", "end"), True),
}
_SERVERS = ("bootstrap.servers", "metadata.broker.list")
_ACKS = ("acks", "request.required.acks")
_ALIASES = {"queue.buffering.max.ms": "linger.ms"}

_MAX_FILE_BYTES = 1 << 20
_PROPERTY = re.compile(r"([a-z][a-z0-9._]*)\s*=\s*([^\0]*)")
_SECRET_NAME = re.compile(r"password|passphrase|secret|key\.pem|jaas|oauthbearer\.config")


class Clients:
    def __init__(self, options: KafkaOptions) -> None:
        """Raises ConfigError."""
        self._path = options.properties_path
        self._given = read_properties(self._path) if self._path else []
        secrets = (one.value for one in self._given if one.is_secret)
        self._secrets = sorted(secrets, key=len, reverse=True)
        self._warned_at: dict[str, float] = {}
        passed_on = filter(_is_passed_on, self._given)
        given = {_ALIASES.get(one.name, one.name): one.value for one in passed_on}
        own: dict[str, Any] = {"bootstrap.servers": options.bootstrap_servers, "logger": self}
        self._properties = _DEFAULTS | given | own
        self.started = time.time()
        # For a new group; None decides by topic. A group whose offset has expired skips nothing.
        self.skips_old_records = _SKIPS_OLD_RECORDS.get(self._properties.get(_RESET, "").lower())
        if self.skips_old_records is not None or _RESET not in self._properties:
            self._properties[_RESET] = "earliest"

    def producer(self, on_error: Callable[[KafkaError], None]) -> Producer:
        """Raises ConfigError, also for what only a consumer would refuse."""
        try:
            self.consumer("check", {"bootstrap.servers": ""}).close()
            return Producer(self._properties | {"error_cb": on_error})
        except (KafkaException, TypeError, ValueError) as error:
            reason = self._without_secrets(_describe(error))
            locations = (one.location for one in self._given if f'"{one.name}"' in reason)
            location = next(locations, self._path or "--kafka-bootstrap-servers")
            raise ConfigError(f"{location}: {reason}") from None

    def consumer(self, group: str, own: dict[str, str]) -> Consumer:
        """It commits no offset that it is not told to store."""
        fixed = {"group.id": group, "enable.auto.offset.store": False, "error_cb": self.log_error}
        return Consumer(self._properties | fixed | own)

    def partitions_of(self, client: Consumer | Producer, topic: str) -> list[TopicPartition]:
        """Blocks, and creates a missing topic. The result is empty until it is known to exist."""
        cluster = client.list_topics(topic, METADATA_TIMEOUT_S)
        found = cluster.topics[topic]
        if found.error and found.error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
            self._create(topic, has_controller=cluster.controller_id in cluster.brokers)
            found = client.list_topics(topic, METADATA_TIMEOUT_S).topics[topic]
        elif found.error:
            self.warn(topic, f"cannot use {topic}: {found.error.str()}")
        return [TopicPartition(topic, number) for number in found.partitions]

    def _create(self, topic: str, has_controller: bool) -> None:
        admin = AdminClient(self._properties | {"allow.auto.create.topics": "true"})
        if not has_controller:  # such a cluster creates a topic only on its first use
            admin.list_topics(topic, METADATA_TIMEOUT_S)
            return
        config = {"max.message.bytes": self._properties["message.max.bytes"]}
        new = NewTopic(topic, _BROKERS_DEFAULT, _BROKERS_DEFAULT, config=config)
        try:
            admin.create_topics([new], request_timeout=3 * METADATA_TIMEOUT_S)[topic].result()
            log.info("created the topic %s", topic)
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                self.warn(topic, f"cannot create {topic}, and will retry", error)

    def warn(self, kind: str, *parts: str | Exception) -> None:
        """From any thread. Errors come in floods, so each kind is logged at most every 30 s."""
        now = time.monotonic()
        if now >= self._warned_at.get(kind, -_REPEAT_AFTER_S) + _REPEAT_AFTER_S:
            self._warned_at[kind] = now
            message = ": ".join(map(_describe, parts))
            log.warning("Kafka: %s", self._without_secrets(message), stacklevel=2)

    def log_error(self, error: KafkaError) -> None:
        self.warn(error.name(), error.str())

    def log(self, level: int, _: str, facility: str, client: str, message: str) -> None:
        """librdkafka's logger."""
        # FAIL is also reported as an error, and CONFWARN is about sharing one set of properties.
        if level >= logging.WARNING and facility not in ("FAIL", "CONFWARN"):
            self.warn(facility, message)
        else:
            log.debug("Kafka: %s %s %s", facility, client, self._without_secrets(message))

    def _without_secrets(self, message: str) -> str:
        for secret in self._secrets:
            message = message.replace(secret, "[redacted]")
        return message


def _is_passed_on(given: Property) -> bool:
    name, value, location = given
    if name in _ACKS and value == "0":
        raise ConfigError(f"{location}: with {name}=0 results can be lost; use all or 1")
    if name in _REFUSED:
        raise ConfigError(f"{location}: remove {name}: {_REFUSED[name]}")
    if given.is_secret and value[0] == value[-1] and value[0] in "\"'":
        log.warning("%s: the quotes are part of the value of %s", location, name)
    if name in _RESERVED:
        log.warning("%s: %s has no effect: the server sets it", location, name)
    return name not in (*_RESERVED, *_SERVERS)


def _describe(error: str | Exception) -> str:
    cause = error.args[0] if isinstance(error, Exception) and error.args else None
    return cause.str() if isinstance(cause, KafkaError) else str(error)


class ClientThread:
    """The thread that polls one client. The server can exit without waiting for it."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._ended = asyncio.Event()

    def start(self, name: str, work: Callable[[], None]) -> None:
        """`work` must return soon after `stopping` is set."""

        def run() -> None:
            unpin()
            try:
                work()
            finally:
                self.post(self._ended.set)

        threading.Thread(target=run, name=name, daemon=True).start()

    def post(self, callback: Callable[..., object], *args: object) -> None:
        """Calls the loop from the thread, which may outlast it if no broker answers."""
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback, *args)

    async def stop(self, timeout_s: float = 4 * POLL_S) -> bool:
        """Returns whether the thread ended in time."""
        self.stopping.set()
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._ended.wait(), timeout_s)
        return self._ended.is_set()


class Property(NamedTuple):
    name: str
    value: str
    location: str  # FILE:LINE

    @property
    def is_secret(self) -> bool:
        return bool(self.value and _SECRET_NAME.search(self.name))


def read_properties(path: str) -> list[Property]:
    """Raises ConfigError. No message quotes a line, which may hold a secret."""
    try:
        if (text := read_small_text(path, _MAX_FILE_BYTES)) is None:
            raise ConfigError(f"{path}: it is over 1 MiB, so it is no file of Kafka properties")
    except OSError as error:
        raise ConfigError(f"{path}: cannot read --kafka-properties: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    properties = []
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        if not line or line.startswith(("#", "!")):
            continue
        if not (match := _PROPERTY.fullmatch(line)):
            raise ConfigError(
                f"{path}:{number}: expected a librdkafka property on one line, "
                "such as security.protocol=SASL_SSL, or a comment that starts with #"
            )
        properties.append(Property(match[1], match[2], f"{path}:{number}"))
    return properties
