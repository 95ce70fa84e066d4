"""Keeps a subscription for each pipeline, and each model, that is loaded."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Collection
from functools import partial

from pyruntime._core import Engine
from pyruntime.integrations.kafka.callbacks import Callbacks
from pyruntime.integrations.kafka.clients import Clients
from pyruntime.integrations.kafka.handlers import Handlers
from pyruntime.integrations.kafka.publisher import Publisher
from pyruntime.integrations.kafka.records import TopicNames, is_topic_name
from pyruntime.integrations.kafka.replies import Replies
from pyruntime.integrations.kafka.sender import Sender
from pyruntime.integrations.kafka.start import Source
from pyruntime.integrations.kafka.subscription import Delivery, Handler, Subscription
from pyruntime.integrations.seldon import flow
from pyruntime.integrations.seldon.definition import PipelineDefinition
from pyruntime.integrations.seldon.pipeline import INPUTS, OUTPUTS, Pipeline
from pyruntime.options import Options
from pyruntime.repository.catalog import Version
from pyruntime.repository.manager import Repository

log = logging.getLogger("pyruntime")

_DRAIN_PAUSE_S = 0.05
_GRACE_SHARE = 1 / 6  # of the time to stop in, for each stage of shutdown


class Kafka:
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
        self._sender = sender = Sender(clients, names.errors)
        self._replies = None
        if kafka.carries_steps:
            self._replies = Replies(clients, f"{kafka.consumer_group}.replies", names.errors)
        publisher = Publisher(clients, sender, names, kafka.carries_steps)
        self._handlers = Handlers(engine, publisher)
        self.callbacks = Callbacks(
            clients, sender, self._replies, publisher, names, kafka.step_timeout_s
        )
        self._pipelines: dict[str, Pipeline] = {}
        self._of_pipelines: dict[str, Subscription] = {}
        self._of_models: dict[str, Subscription] = {}
        self._stopping: set[asyncio.Task[None]] = set()
        self._is_following = False
        repository.on_change(self._follow)

    def start(self) -> None:
        self._is_following = True
        self._follow()

    async def stop_pipelines(self, left_s: float) -> None:
        """The server has `left_s` to end."""
        self._grace_s = left_s * _GRACE_SHARE
        self._is_following = False
        asyncio.get_running_loop().call_later(left_s / 2, self.callbacks.stop_waiting_for_broker)
        await self._stop_all(self._of_pipelines)

    async def stop_steps(self) -> None:
        """Once no request can begin. Those that go on may need this server's own models."""
        deadline = time.monotonic() + self._grace_s
        while self._replies and self._has_runs() and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_PAUSE_S)
        self.callbacks.abandon()
        await self._stop_all(self._of_models)

    async def close(self) -> None:
        self.callbacks.abandon()
        await asyncio.gather(
            self._sender.close(), *([self._replies.close()] if self._replies else [])
        )

    def _loaded(self) -> dict[str, Version]:
        entries = self._repository.catalog.values()
        return {one.name: one.versions[max(one.versions)] for one in entries if one.versions}

    def _has_runs(self) -> bool:
        models = (one.model for one in self._loaded().values() if one.definition)
        return any(model.open_calls or model.backlog for model in models)

    def _follow(self) -> None:
        if not self._is_following:
            return
        loaded = self._loaded()
        self._pipelines = {
            name: one.definition.pipeline
            for name, one in loaded.items()
            if isinstance(one.definition, PipelineDefinition)
        }
        handlers: dict[Source, Handler] = {
            self._source_of(one): partial(self._for_pipeline, name)
            for name, one in self._pipelines.items()
        }
        self._subscribe(self._of_pipelines, handlers, self._max_per_pipeline)
        if self._replies is None:
            return
        steps = {step.name for one in self._pipelines.values() for step in one.steps}
        self._replies.follow([self._names.model(step, OUTPUTS) for step in steps])
        handlers = {
            Source(self._names.model(name, INPUTS), (self._names.model(name, OUTPUTS),)): partial(
                self._handlers.for_model, name
            )
            for name, one in loaded.items()
            if not one.model.is_decoupled and (name in steps or name not in self._pipelines)
        }
        self._subscribe(self._of_models, handlers, self._options.max_in_flight)

    def _source_of(self, pipeline: Pipeline) -> Source:
        names = self._names
        results = [names.model(step, OUTPUTS) for step in flow.side_steps(pipeline)]
        outputs = names.pipeline(pipeline.name, OUTPUTS)
        # Other pipelines may share a model's topic, so it tells less.
        witness = outputs if pipeline.output else results[0]
        topics = tuple(filter(is_topic_name, [outputs, *results]))
        return Source(names.pipeline(pipeline.name, INPUTS), topics, witness)

    async def _for_pipeline(self, name: str, delivery: Delivery) -> bool:
        pipeline = self._pipelines.get(name)
        return pipeline is not None and await self._handlers.for_pipeline(pipeline, delivery)

    def _subscribe(
        self, current: dict[str, Subscription], wanted: dict[Source, Handler], max_in_flight: int
    ) -> None:
        self._stop(current, current.keys() - {one.topic for one in wanted})
        for source, handle in wanted.items():
            topic = source.topic
            if not is_topic_name(topic):
                allowed = "249 letters, digits, '.', '_' and '-'"
                self._clients.warn(topic, f"cannot consume {topic!r}: a topic has up to {allowed}")
            elif topic not in current:
                # A group for each topic, so that loading a model disturbs no other's consumers.
                group = f"{self._options.consumer_group}.{topic}"
                log.info("consuming %s in the group %s", topic, group)
                current[topic] = Subscription(
                    self._clients, source, group, handle, max_in_flight, self._grace_s
                )

    def _stop(self, current: dict[str, Subscription], topics: Collection[str]) -> None:
        for topic in topics:
            task = asyncio.create_task(current.pop(topic).stop(self._grace_s))
            self._stopping.add(task)
            task.add_done_callback(self._stopping.remove)

    async def _stop_all(self, current: dict[str, Subscription]) -> None:
        self._stop(current, list(current))
        await asyncio.gather(*self._stopping)
