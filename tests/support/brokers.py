"""A Kafka cluster for tests, and a client of it that follows Seldon's conventions.

The cluster is librdkafka's mock, unless PYRUNTIME_TEST_KAFKA gives a real one's HOST:PORT.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import uuid
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition, cimpl
from confluent_kafka.admin import AdminClient, NewTopic
from harness import free_ports, wait_until
from tritonclient.grpc import service_pb2

PARTITIONS = 4  # as the mock gives a topic
_PRODUCE_REQUEST = 0


class MockCluster:
    """What `test.mock.num.brokers` starts, through the C functions that can also break it."""

    def __init__(self):
        self._library = library = ctypes.CDLL(cimpl.__file__)
        for name in ("new", "handle_mock_cluster", "conf_new"):
            getattr(library, f"rd_kafka_{name}").restype = ctypes.c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        conf, problem = (
            ctypes.c_void_p(library.rd_kafka_conf_new()),
            ctypes.create_string_buffer(512),
        )
        room = ctypes.c_size_t(len(problem))
        for name, value in ((b"test.mock.num.brokers", b"1"), (b"log_level", b"3")):
            assert library.rd_kafka_conf_set(conf, name, value, problem, room) == 0, problem.value
        self._client = ctypes.c_void_p(library.rd_kafka_new(0, conf, problem, room))
        self._cluster = ctypes.c_void_p(library.rd_kafka_handle_mock_cluster(self._client))
        library.rd_kafka_mock_group_initial_rebalance_delay_ms(self._cluster, 0)
        self.address = library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._library.rd_kafka_destroy(self._client)

    def send_header(self, topic, name):
        """A record that has only a header, whose name need not be text, as Python's must."""
        topic_field, partition_field, header_field, end = 1, 3, 9, 0
        fields = (topic_field, topic.encode(), partition_field, 0, header_field, name, b"")
        assert self._library.rd_kafka_producev(self._client, *fields, ctypes.c_ssize_t(0), end) == 0

    @contextlib.contextmanager
    def down(self):
        self._library.rd_kafka_mock_broker_set_down(self._cluster, 1)
        yield
        self._library.rd_kafka_mock_broker_set_up(self._cluster, 1)

    @contextlib.contextmanager
    def refusing_records(self, code):
        codes = (ctypes.c_int * 10_000)(*[code] * 10_000)
        count = ctypes.c_size_t(len(codes))
        self._library.rd_kafka_mock_push_request_errors_array(
            self._cluster, _PRODUCE_REQUEST, count, codes
        )
        yield
        self._library.rd_kafka_mock_clear_request_errors(self._cluster, _PRODUCE_REQUEST)


class ApacheKafka:
    """One broker on loopback, from the scripts in a distribution's `bin`, which is on PATH."""

    is_installed = bool(shutil.which("kafka-server-start.sh"))

    def __init__(self, folder):
        port, controller = free_ports(2)
        self.address = f"127.0.0.1:{port}"
        self._folder = folder
        self._settings = folder / "server.properties"
        self._environment = os.environ | {"LOG_DIR": str(folder), "KAFKA_JMX_OPTS": "-Dno.jmx"}
        self._settings.write_text(f"""
            process.roles=broker,controller
            node.id=1
            listeners=PLAINTEXT://{self.address},CONTROLLER://127.0.0.1:{controller}
            controller.listener.names=CONTROLLER
            controller.quorum.voters=1@127.0.0.1:{controller}
            log.dirs={folder}/data
            auto.create.topics.enable=false
            num.partitions={PARTITIONS}
            offsets.topic.num.partitions=1
            offsets.topic.replication.factor=1
            group.initial.rebalance.delay.ms=0
        """)

    def __enter__(self):
        command = ["kafka-storage.sh", "format", "-t", "A" * 21 + "g", "-c", self._settings]
        subprocess.run(command, env=self._environment, check=True)
        self._start()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    @contextlib.contextmanager
    def down(self):
        """Killed, and then started again on the same files."""
        self.__exit__()
        yield
        self._start()

    def _start(self):
        with (self._folder / "output.log").open("a") as log:
            command = ["kafka-server-start.sh", self._settings]
            self._process = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)
        AdminClient({"bootstrap.servers": self.address, "log_level": 0}).list_topics(timeout=120)


class Seen(NamedTuple):
    key: bytes
    value: bytes
    headers: dict
    partition: int

    @property
    def response(self):
        return service_pb2.ModelInferResponse.FromString(self.value)

    @property
    def outputs(self):
        """In order, as (NAME, NUMBER...)."""
        response = self.response
        pairs = zip(response.outputs, response.raw_output_contents, strict=True)
        return [(one.name, *np.frombuffer(raw, np.float32).tolist()) for one, raw in pairs]

    @property
    def error(self):
        return self.headers["seldon-pipeline-errors"].decode(), self.value.decode()

    @property
    def outcome(self):
        """The error's text, or the result's first number."""
        return self.error[1] if "seldon-pipeline-errors" in self.headers else self.outputs[0][1]


def request(id="", shape=(1,), **numbers):
    message = service_pb2.ModelInferRequest(id=id)
    for name, x in numbers.items():
        message.inputs.add(name=name, datatype="FP32", shape=shape).contents.fp32_contents.append(x)
    return message.SerializeToString()


class Topics:
    """A namespace of its own. A topic is named without that, as in `pipeline.N.inputs`."""

    def __init__(self, address, folder, is_mock):
        self._namespace = uuid.uuid4().hex[:12]
        self._folder = folder
        self._is_mock = is_mock
        self._config = {"bootstrap.servers": address, "log_level": 2, "message.max.bytes": 10**7}
        self._producer = Producer(self._config | {"linger.ms": 1})
        self._reader = self._consumer("reader")
        self._made = set()
        self._followed = set()
        self._seen = defaultdict(list)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._reader.close()
        self._producer.close()

    def flags(self, *topics, session_ms=20_000, more=""):
        """For a server. `topics` are made first, so that their partitions are known."""
        for topic in topics:
            self.full_name(topic)
        properties = self._folder / "client.properties"
        properties.write_text(
            f"session.timeout.ms={session_ms if self._is_mock else max(session_ms, 6000)}\n"
            "heartbeat.interval.ms=300\nauto.commit.interval.ms=50\nreconnect.backoff.max.ms=200\n"
            "fetch.wait.max.ms=20\n"  # the mock waits all of it, even if a record comes
            f"{more}\n"
        )
        return [
            f"--kafka-bootstrap-servers={self._config['bootstrap.servers']}",
            f"--kafka-properties={properties}",
            "--kafka-topic-prefix=test",
            f"--kafka-namespace={self._namespace}",
            "--kafka-consumer-group=servers",
        ]

    def send(self, topic, value, key, headers=(), partition=0):
        headers = list(dict(headers).items())
        self._producer.produce(self.full_name(topic), value, key, partition, headers=headers)

    def ask(self, pipeline, value, key=None, headers=(), partition=0):
        """Returns the key, which is a new one unless it is given."""
        key = uuid.uuid4().hex.encode() if key is None else key
        headers = {"pipeline": pipeline, **dict(headers)}
        self.send(f"pipeline.{pipeline}.inputs", value, key, headers, partition)
        return key

    def flush(self):
        assert self._producer.flush(30) == 0

    def seen(self, topic):
        """All that has been read from the topic so far."""
        name = self.full_name(topic)
        if name not in self._followed:
            self._followed.add(name)
            self._reader.incremental_assign([TopicPartition(name, n, 0) for n in range(PARTITIONS)])
        for one in self._reader.consume(10_000, 0):
            if not one.error():
                seen = Seen(one.key(), one.value(), dict(one.headers() or ()), one.partition())
                self._seen[one.topic()].append(seen)
        return self._seen[name]

    def whole(self, topic):
        """All that the topic holds now."""
        count = sum(self.ends(topic))
        wait_until(lambda: len(self.seen(topic)) >= count)
        return self.seen(topic)

    def next(self, topic, key):
        """The first record that has this key."""
        return wait_until(lambda: next((s for s in self.seen(topic) if s.key == key), None))

    def ends(self, topic):
        partitions = (TopicPartition(self.full_name(topic), n) for n in range(PARTITIONS))
        return [self._reader.get_watermark_offsets(one, 30)[1] for one in partitions]

    def committed(self, topic):
        name = self.full_name(topic)
        with contextlib.closing(self._consumer(f"servers.{name}")) as consumer:
            found = consumer.committed([TopicPartition(name, n) for n in range(PARTITIONS)], 30)
        return [max(one.offset, 0) for one in found]

    def commit(self, topic, partition, offset):
        """As an earlier member of the servers' group."""
        name = self.full_name(topic)
        with contextlib.closing(self._consumer(f"servers.{name}")) as consumer:
            consumer.commit(offsets=[TopicPartition(name, partition, offset)], asynchronous=False)

    def await_commits(self, topic):
        self.flush()
        wait_until(lambda: self.committed(topic) == self.ends(topic))

    def _consumer(self, group):
        own = {"group.id": group, "enable.auto.commit": False, "fetch.wait.max.ms": 20}
        return Consumer(self._config | own)

    def await_topic(self, topic):
        """One that a server is to make."""
        name = f"test.{self._namespace}.{topic}"
        wait_until(lambda: name in self._producer.list_topics(timeout=30).topics, seconds=60)
        self._made.add(name)

    def full_name(self, topic):
        """Makes the topic, if it is new."""
        name = f"test.{self._namespace}.{topic}"
        if name not in self._made:
            self._made.add(name)
            if not self._is_mock:
                admin = AdminClient(self._config)
                making = admin.create_topics([NewTopic(name, PARTITIONS)])[name]
                if error := making.exception(30):
                    assert error.args[0].code() == KafkaError.TOPIC_ALREADY_EXISTS
            wait_until(lambda: self._producer.list_topics(name, 30).topics[name].partitions)
        return name


@contextlib.contextmanager
def cluster(folder):
    if address := os.environ.get("PYRUNTIME_TEST_KAFKA"):
        with Topics(address, folder, is_mock=False) as topics:
            yield topics
    else:
        with MockCluster() as mock, Topics(mock.address, folder, is_mock=True) as topics:
            yield topics


def topics_of(pipelines=(), models=()):
    owners = [*(f"pipeline.{name}" for name in pipelines), *(f"model.{name}" for name in models)]
    return ["errors.errors", *(f"{one}.{side}" for one in owners for side in ("inputs", "outputs"))]
