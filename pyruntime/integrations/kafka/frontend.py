"""Keeps a Kafka subscription for each loaded pipeline and, with --kafka-steps, each model, and runs
the records that they consume.
"""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Collection, Hashable
from functools import partial

from pyruntime._core import Code, CompletionTracker, Engine, Error, Packet, Phase
from pyruntime.common.tasks import spawn
from pyruntime.graphs import calls
from pyruntime.graphs.codecs import Encoding
from pyruntime.integrations.kafka import records
from pyruntime.integrations.kafka.clients import Clients
from pyruntime.integrations.kafka.offsets import ConsumedTopic
from pyruntime.integrations.kafka.pipeline_callbacks import PipelineCallbacks
from pyruntime.integrations.kafka.producer import RecordProducer
from pyruntime.integrations.kafka.records import TopicNames, is_topic_name, read_request
from pyruntime.integrations.kafka.result_publisher import ResultPublisher
from pyruntime.integrations.kafka.step_replies import StepReplyReader
from pyruntime.integrations.kafka.subscription import Delivery, Handler, Subscription
from pyruntime.integrations.seldon.definition import PipelineDefinition
from pyruntime.integrations.seldon.pipeline import INPUTS, OUTPUTS, Pipeline
from pyruntime.options.fields import Options
from pyruntime.repository.loaded_version import LoadedVersion
from pyruntime.repository.manager import Repository

log = logging.getLogger("pyruntime")

# Each stage of shutdown may take this share of what is left of --exit-timeout-secs after the wait
# for open sequences.
_GRACE_SHARE = 1 / 6

_Subscriptions = dict[str, Subscription]  # by topic


class KafkaFrontend:
    """Shutdown is `stop_pipelines`, `stop_steps`, and then unloading the models."""

    def __init__(self, options: Options, engine: Engine, repository: Repository) -> None:
        """Raises ConfigError."""
        assert options.kafka is not None
        self._options = kafka = options.kafka
        self._max_per_pipeline = min(kafka.max_in_flight, options.pipelines.max_backlog)
        self._grace_s = options.exit_timeout_s * _GRACE_SHARE
        self._repository = repository
        self._names = names = TopicNames(kafka)
        self._clients = clients = Clients(kafka)
        self._producer = producer = RecordProducer(clients, names.errors)
        self._replies = None
        if kafka.carries_steps:
            self._replies = StepReplyReader(clients, self._group("replies"), names.errors)
        publisher = ResultPublisher(clients, producer, names, kafka.carries_steps)
        self._runner = _RecordRunner(engine, publisher)
        self.callbacks = PipelineCallbacks(
            clients, producer, self._replies, publisher, names, kafka.step_timeout_s
        )
        self._pipelines: dict[str, Pipeline] = {}
        self._pipeline_subscriptions: _Subscriptions = {}
        self._model_subscriptions: _Subscriptions = {}
        self._stopping: set[asyncio.Task[None]] = set()
        self._follows_repository = False
        repository.lifecycle.after_commit.append(self._update_subscriptions)

    def start(self) -> None:
        self._follows_repository = True
        self._update_subscriptions()

    async def stop_pipelines(self, left_s: float) -> None:
        """The server has `left_s` to end."""
        self._grace_s = left_s * _GRACE_SHARE
        self._follows_repository = False
        asyncio.get_running_loop().call_later(left_s / 2, self.callbacks.stop_waiting_for_broker)
        await self._stop_all(self._pipeline_subscriptions)

    async def stop_steps(self) -> None:
        """Call it once no request can begin. Unfinished ones may need this server's own models."""
        if self._replies:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._wait_for_executions(), self._grace_s)
        self.callbacks.abandon()
        await self._stop_all(self._model_subscriptions)

    async def close(self) -> None:
        self.callbacks.abandon()
        await asyncio.gather(*(one.close() for one in (self._producer, self._replies) if one))

    def _loaded(self) -> dict[str, LoadedVersion]:
        entries = self._repository.catalog.values()
        return {one.name: one.versions[max(one.versions)] for one in entries if one.versions}

    async def _wait_for_executions(self) -> None:
        graphs = [one.model for one in self._loaded().values() if one.definition]
        while busy := [graph for graph in graphs if graph.open_calls or graph.backlog]:
            await self._repository.lifecycle.runtime.drained(busy[0])

    def _update_subscriptions(self) -> None:
        if not self._follows_repository:
            return
        loaded = self._loaded()
        self._pipelines = {
            name: one.definition.pipeline
            for name, one in loaded.items()
            if isinstance(one.definition, PipelineDefinition)
        }
        handlers: dict[ConsumedTopic, Handler] = {
            self._pipeline_topic(one): partial(self._for_pipeline, name)
            for name, one in self._pipelines.items()
        }
        self._subscribe(self._pipeline_subscriptions, handlers)
        if self._replies is None:
            return
        steps = {step.name for one in self._pipelines.values() for step in one.steps}
        self._replies.follow([self._names.model(step, OUTPUTS) for step in steps])
        handlers = {
            self._model_topic(name): partial(self._runner.handle, name, None)
            for name, one in loaded.items()
            if not one.model.is_decoupled and (name in steps or name not in self._pipelines)
        }
        self._subscribe(self._model_subscriptions, handlers)

    def _model_topic(self, name: str) -> ConsumedTopic:
        topic, outputs = self._names.model(name, INPUTS), self._names.model(name, OUTPUTS)
        return ConsumedTopic(topic, self._group(topic), self._options.max_in_flight, (outputs,), "")

    def _pipeline_topic(self, pipeline: Pipeline) -> ConsumedTopic:
        topic, outputs = (self._names.pipeline(pipeline.name, side) for side in (INPUTS, OUTPUTS))
        of_steps = [self._names.model(step, OUTPUTS) for step in pipeline.side_steps()]
        # Records here show that the pipeline has served. A step's topic may also hold others'.
        probed = outputs if pipeline.output else of_steps[0]
        results = tuple(filter(is_topic_name, [outputs, *of_steps]))
        return ConsumedTopic(topic, self._group(topic), self._max_per_pipeline, results, probed)

    def _group(self, suffix: str) -> str:
        return f"{self._options.consumer_group}.{suffix}"

    async def _for_pipeline(self, name: str, delivery: Delivery) -> bool:
        pipeline = self._pipelines.get(name)
        return pipeline is not None and await self._runner.handle(name, pipeline, delivery)

    def _subscribe(self, current: _Subscriptions, wanted: dict[ConsumedTopic, Handler]) -> None:
        self._stop(current, current.keys() - {one.topic for one in wanted})
        for source, handler in wanted.items():
            topic = source.topic
            if not is_topic_name(topic):
                allowed = "249 letters, digits, '.', '_' and '-'"
                self._clients.warn(topic, f"cannot consume {topic!r}: a topic has up to {allowed}")
            elif topic not in current:
                log.info("consuming %s in the group %s", topic, source.group)
                current[topic] = Subscription(self._clients, source, handler, self._grace_s)

    def _stop(self, current: _Subscriptions, topics: Collection[str]) -> None:
        for topic in topics:
            spawn(current.pop(topic).stop(self._grace_s), self._stopping)

    async def _stop_all(self, current: _Subscriptions) -> None:
        self._stop(current, list(current))
        await asyncio.gather(*self._stopping)


class _RecordRunner:
    """Runs a record through its pipeline or model, and publishes the result.

    The core retries a record's calls for as long as their failures are transient.
    """

    def __init__(self, engine: Engine, publisher: ResultPublisher) -> None:
        self._engine = engine
        self._publisher = publisher
        # By pipeline or model, the keys and sequences whose records are left for the next server.
        self._postponed: defaultdict[str, set[Hashable]] = defaultdict(set)

    async def handle(self, name: str, pipeline: Pipeline | None, delivery: Delivery) -> bool:
        """Returns False if the record must be read again, because a model was unloaded."""
        if await self._run(name, pipeline, delivery):
            return True
        if self._engine.phase is Phase.STOPPING:
            # Reading it again would not help, and would cut the sequences that are still open.
            self._postponed[name].update(delivery.position.keys)
            if not delivery.is_parked:
                delivery.park(0)
            await asyncio.Event().wait()  # until its subscription stops
        return False

    async def _run(self, name: str, pipeline: Pipeline | None, delivery: Delivery) -> bool:
        """Returns once the side steps and the fed pipelines have published too."""
        labels = delivery.record._replace(value=b"")
        packet, encoding = await self._read(delivery, name if pipeline else "")
        if self._postponed and not self._postponed[name].isdisjoint(delivery.position.keys):
            return False
        changed = asyncio.Event()
        tracker = CompletionTracker(self._engine, "Kafka: records", changed.set)
        with contextlib.closing(tracker):
            if packet.code is Code.OK:
                packet = packet.replace(context=packet.context.replace(tracker=tracker))
                try:
                    packet = await calls.call(name, "", packet)
                except Error:  # it is unloaded, or takes no such request while the server stops
                    return False
                if tracker.is_incomplete:
                    return False
            publication = None  # a pipeline with no spec.output publishes no result
            if pipeline is None:
                labels = labels.without([records.FAILED_STEP])
                publication = await self._publisher.of_model(name, labels, packet, encoding)
            elif pipeline.output or packet.code is Code.INVALID_ARGUMENT:
                labels = labels.for_pipeline(name)
                publication = await self._publisher.of_pipeline(pipeline, labels, packet, encoding)
            del packet  # a slow broker must not hold its memory in the pool
            if publication:
                await self._publisher.publish(publication)
            del publication
            while tracker.is_busy and not tracker.is_incomplete:
                if not (delivery.is_parked or tracker.is_working):
                    delivery.park(tracker.nbytes)
                changed.clear()
                await changed.wait()
            return not tracker.is_incomplete

    async def _read(self, delivery: Delivery, pipeline: str) -> tuple[Packet, Encoding]:
        """The request or a failure, once the earlier records of its key and sequence have ended."""
        record = delivery.record
        template = Packet(self._engine, record.context())
        async with delivery.reading:
            try:
                request, encoding = await read_request(template, record, pipeline)
            except Error as error:
                request = template.replace(code=Code.INVALID_ARGUMENT, message=error.args[1])
                encoding = Encoding.PROTO
            keys: list[Hashable] = [record.key, request.context.sequence_id]
            delivery.enqueue(filter(None, keys))
        await delivery.position.wait()
        return request, encoding
