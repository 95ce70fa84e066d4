"""Keeps a Kafka subscription for each loaded pipeline and, with --kafka-steps, each model."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Collection
from functools import partial

from pyruntime._core import Engine
from pyruntime.integrations.kafka.clients import Clients
from pyruntime.integrations.kafka.pipeline_callbacks import PipelineCallbacks
from pyruntime.integrations.kafka.producer import RecordProducer
from pyruntime.integrations.kafka.record_handlers import RecordHandlers
from pyruntime.integrations.kafka.records import TopicNames, is_topic_name
from pyruntime.integrations.kafka.result_publisher import ResultPublisher
from pyruntime.integrations.kafka.step_replies import StepReplyReader
from pyruntime.integrations.kafka.subscription import Delivery, Handler, Subscription
from pyruntime.integrations.kafka.topic_setup import ConsumedTopic
from pyruntime.integrations.seldon import dataflow
from pyruntime.integrations.seldon.definition import PipelineDefinition
from pyruntime.integrations.seldon.pipeline import INPUTS, OUTPUTS, Pipeline
from pyruntime.options import Options
from pyruntime.repository.loaded_version import LoadedVersion
from pyruntime.repository.manager import Repository

log = logging.getLogger("pyruntime")

_GRACE_SHARE = 1 / 6  # of the time to stop in, for each stage of shutdown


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
            self._replies = StepReplyReader(
                clients, f"{kafka.consumer_group}.replies", names.errors
            )
        publisher = ResultPublisher(clients, producer, names, kafka.carries_steps)
        self._handlers = RecordHandlers(engine, publisher)
        self.callbacks = PipelineCallbacks(
            clients, producer, self._replies, publisher, names, kafka.step_timeout_s
        )
        self._pipelines: dict[str, Pipeline] = {}
        self._pipeline_subscriptions: dict[str, Subscription] = {}
        self._model_subscriptions: dict[str, Subscription] = {}
        self._stopping: set[asyncio.Task[None]] = set()
        self._is_started = False
        repository.on_change(self._update_subscriptions)

    def start(self) -> None:
        self._is_started = True
        self._update_subscriptions()

    async def stop_pipelines(self, left_s: float) -> None:
        """The server has `left_s` to end."""
        self._grace_s = left_s * _GRACE_SHARE
        self._is_started = False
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
        await asyncio.gather(
            self._producer.close(), *([self._replies.close()] if self._replies else [])
        )

    def _loaded(self) -> dict[str, LoadedVersion]:
        entries = self._repository.catalog.values()
        return {one.name: one.versions[max(one.versions)] for one in entries if one.versions}

    async def _wait_for_executions(self) -> None:
        graphs = [one.model for one in self._loaded().values() if one.definition]
        while busy := [graph for graph in graphs if graph.open_calls or graph.backlog]:
            await self._repository.wait_drained(busy[0])

    def _update_subscriptions(self) -> None:
        if not self._is_started:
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
        self._subscribe(self._pipeline_subscriptions, handlers, self._max_per_pipeline)
        if self._replies is None:
            return
        steps = {step.name for one in self._pipelines.values() for step in one.steps}
        self._replies.follow([self._names.model(step, OUTPUTS) for step in steps])
        handlers = {
            self._model_topic(name): partial(self._handlers.for_model, name)
            for name, one in loaded.items()
            if not one.model.is_decoupled and (name in steps or name not in self._pipelines)
        }
        self._subscribe(self._model_subscriptions, handlers, self._options.max_in_flight)

    def _model_topic(self, name: str) -> ConsumedTopic:
        return ConsumedTopic(self._names.model(name, INPUTS), (self._names.model(name, OUTPUTS),))

    def _pipeline_topic(self, pipeline: Pipeline) -> ConsumedTopic:
        names = self._names
        results = [names.model(step, OUTPUTS) for step in dataflow.side_steps(pipeline)]
        outputs = names.pipeline(pipeline.name, OUTPUTS)
        # Other pipelines may share a model's topic, so it is weaker evidence.
        probe_topic = outputs if pipeline.output else results[0]
        topics = tuple(filter(is_topic_name, [outputs, *results]))
        return ConsumedTopic(names.pipeline(pipeline.name, INPUTS), topics, probe_topic)

    async def _for_pipeline(self, name: str, delivery: Delivery) -> bool:
        pipeline = self._pipelines.get(name)
        return pipeline is not None and await self._handlers.for_pipeline(pipeline, delivery)

    def _subscribe(
        self,
        current: dict[str, Subscription],
        wanted: dict[ConsumedTopic, Handler],
        max_in_flight: int,
    ) -> None:
        self._stop(current, current.keys() - {one.topic for one in wanted})
        for source, handler in wanted.items():
            topic = source.topic
            if not is_topic_name(topic):
                allowed = "249 letters, digits, '.', '_' and '-'"
                self._clients.warn(topic, f"cannot consume {topic!r}: a topic has up to {allowed}")
            elif topic not in current:
                # A group for each topic, so that loading a model disturbs no other's consumers.
                group = f"{self._options.consumer_group}.{topic}"
                log.info("consuming %s in the group %s", topic, group)
                current[topic] = Subscription(
                    self._clients, source, group, handler, max_in_flight, self._grace_s
                )

    def _stop(self, current: dict[str, Subscription], topics: Collection[str]) -> None:
        for topic in topics:
            task = asyncio.create_task(current.pop(topic).stop(self._grace_s))
            self._stopping.add(task)
            task.add_done_callback(self._stopping.remove)

    async def _stop_all(self, current: dict[str, Subscription]) -> None:
        self._stop(current, list(current))
        await asyncio.gather(*self._stopping)
