"""The callback nodes through which a running pipeline calls steps and publishes results on Kafka.

This implements `seldon.results.Topics`.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from pyruntime._core import Code, Context, Error, Packet
from pyruntime.graphs import codecs
from pyruntime.graphs.codecs import Encoding
from pyruntime.graphs.ir import Outcome
from pyruntime.integrations.kafka import records
from pyruntime.integrations.kafka.clients import Clients
from pyruntime.integrations.kafka.producer import RecordProducer, UnsendableError
from pyruntime.integrations.kafka.records import Record, TopicNames
from pyruntime.integrations.kafka.result_publisher import Publication, ResultPublisher
from pyruntime.integrations.kafka.step_replies import StepReplyReader
from pyruntime.integrations.kafka.subscription import KeyQueues, QueuePosition
from pyruntime.integrations.seldon.pipeline import INPUTS, OUTPUTS, Pipeline

log = logging.getLogger("pyruntime")

_NO_BROKER = "no Kafka broker answers"


@dataclass(eq=False)
class PipelineCallbacks:
    """Each waits out a broker outage, except a step that an HTTP or gRPC caller is waiting for.

    A waiting result counts in the pipeline's backlog, which refuses new callers when it is full.
    """

    _clients: Clients
    _producer: RecordProducer
    _replies: StepReplyReader | None  # None unless steps talk through their topics
    _publisher: ResultPublisher
    _names: TopicNames
    _step_timeout_s: float

    def __post_init__(self) -> None:
        self._fail_fast: set[asyncio.Future[Record]] = set()  # replies that an outage fails
        self._calling: set[asyncio.Task[object]] = set()
        self._publishing: set[asyncio.Task[object]] = set()
        self._queues: KeyQueues = {}  # of sequences, at each step
        self._is_abandoned = False
        self._is_exit_near = False
        self._producer.on_down = self._on_broker_down

    def abandon(self) -> None:
        """At shutdown, once no more offsets will be stored: stops waiting for any step."""
        self._is_abandoned = True
        for task in self._calling:
            task.cancel()

    def stop_waiting_for_broker(self) -> None:
        """Late in a shutdown, so that the models can still be unloaded in time."""
        self._is_exit_near = True
        if self._producer.is_down:  # its next probe may take longer than the time that is left
            self._on_broker_down()

    async def call_step(
        self, pipeline: str, step: str, is_side_step: bool, packet: Packet
    ) -> Outcome:
        if self._is_abandoned:
            raise asyncio.CancelledError
        template = Packet(packet.engine, _context_for_step(packet)).replace(model=step)
        labels = Record.of_request(template.context, pipeline)
        sequence = template.context.sequence_id
        outlasts_outage = is_side_step or template.context.tracker is not None
        position = QueuePosition(self._queues, [(step, sequence)] if sequence else [])
        try:
            with _tracked_in(self._calling):
                await position.wait()
                request = packet.replace(context=template.context)
                value = await codecs.encode_request(request, Encoding.PROTO, step)
                record = labels._replace(value=value)
                reply = await self._request_reply(step, record, sequence, outlasts_outage)
            if reply.header(records.FAILED_STEP) is None:
                return 0, await codecs.decode_response(template, reply.value, Encoding.PROTO)
            message = reply.value.decode(errors="replace")
        except Error as error:  # which the model's server knows nothing of
            code, message = error.args
            error.__traceback__ = None  # a cycle through the reply's future would keep the packet
            if code is not Code.UNAVAILABLE:  # its caller must not wait for the broker
                failed = template.replace(code=Code.STEP_FAILED, message=message)
                await self._publish(failed, await self._publisher.of_model(step, labels, failed))
        finally:
            position.leave()
        return 0, template.replace(code=Code.STEP_FAILED, message=f"{step} : {message}")

    async def publish_step(self, pipeline: str, step: str, packet: Packet) -> Outcome:
        response = packet.replace(message=packet.message.removeprefix(f"{step} : "))
        labels = Record.of_request(packet.context, pipeline)
        await self._publish(packet, await self._publisher.of_model(step, labels, response))
        return 0, packet

    async def publish_result(self, pipeline: Pipeline, packet: Packet) -> Outcome:
        if packet.code is Code.UNAVAILABLE and (tracker := packet.context.tracker):
            tracker.mark_incomplete()  # the pipeline was unloaded after it was fed
        if not (self._is_abandoned and packet.code is Code.CANCELLED):
            labels = Record.of_request(packet.context, pipeline.name)
            result = await self._publisher.of_pipeline(pipeline, labels, packet, Encoding.PROTO)
            await self._publish(packet, result)
        return 0, packet

    async def _publish(self, packet: Packet, publication: Publication) -> None:
        tracker = packet.context.tracker
        if tracker is None or tracker.is_awaited or not publication.failure:
            if self._is_exit_near:
                asyncio.get_running_loop().call_soon(self.stop_waiting_for_broker)
            with _tracked_in(self._publishing):
                await self._publisher.publish(publication)

    async def _request_reply(
        self, step: str, request: Record, sequence: int | str, outlasts_outage: bool
    ) -> Record:
        """Raises Error."""
        replies = self._replies
        assert replies is not None
        if self._producer.is_down and not outlasts_outage:
            raise Error(Code.UNAVAILABLE, _NO_BROKER)
        inputs, outputs = self._names.model(step, INPUTS), self._names.model(step, OUTPUTS)

        async def send(record: Record) -> None:
            await replies.until_reading(outputs)
            try:
                await self._producer.send(inputs, record, any_partition=True, sequence=sequence)
            except UnsendableError as error:
                _fail(reply, Code.INVALID_ARGUMENT, f"cannot send the request: {error}")

        with replies.expecting(outputs) as (call, reply):
            sending = asyncio.create_task(send(request.with_header(records.CALL, call)))
            loop = reply.get_loop()
            timer = loop.call_later(self._step_timeout_s, self._on_step_timeout, inputs, reply)
            if not outlasts_outage:
                self._fail_fast.add(reply)
            try:
                return await reply
            finally:
                self._fail_fast.discard(reply)
                timer.cancel()
                sending.cancel()

    def _on_step_timeout(self, topic: str, reply: asyncio.Future[Record]) -> None:
        problem = (
            f"no answer from {topic} in {self._step_timeout_s} s (--kafka-step-timeout-secs); "
            "a server that has the model and --kafka-steps must be running"
        )
        if reply in self._fail_fast:
            _fail(reply, Code.DEADLINE_EXCEEDED, problem)
        else:
            self._clients.warn(topic, problem)

    def _on_broker_down(self) -> None:
        for reply in self._fail_fast:
            _fail(reply, Code.UNAVAILABLE, _NO_BROKER)
        if self._is_exit_near and self._publishing:
            log.error("Kafka: %d results were never sent: %s", len(self._publishing), _NO_BROKER)
            for task in self._publishing:
                task.cancel()


@contextlib.contextmanager
def _tracked_in(tasks: set[asyncio.Task[object]]) -> Iterator[None]:
    task = asyncio.current_task()
    assert task is not None
    tasks.add(task)
    try:
        yield
    finally:
        tasks.remove(task)


def _context_for_step(packet: Packet) -> Context:
    """The context that `ir.CallNode.carries_parameters` would give a local step."""
    context = packet.context
    if not packet.model:
        return context
    parameters = context.parameters
    parameters.pop("content_type", None)
    return context.replace(parameters=parameters | packet.parameters)


def _fail(reply: asyncio.Future[Record], code: Code, message: str) -> None:
    if not reply.done():
        reply.set_exception(Error(code, message))
