"""Encodes responses and failures as records, and sends them to the outputs and errors topics."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyruntime._core import Code, Error, Packet
from pyruntime.graphs import codecs
from pyruntime.graphs.codecs import Encoding
from pyruntime.integrations.kafka import records
from pyruntime.integrations.kafka.clients import Clients
from pyruntime.integrations.kafka.producer import RecordProducer, UnsendableError
from pyruntime.integrations.kafka.records import Record, TopicNames
from pyruntime.integrations.seldon.pipeline import OUTPUTS, Pipeline

_MAX_MESSAGE_CHARS = 16 << 10
_RETRY_S = 1.0
# What an error keeps of a record whose own key and headers leave no room for it.
_MAX_LABEL_BYTES = 256
_KEPT_HEADERS = (records.PIPELINE, records.VERSION, records.REQUEST_ID, records.CALL)


class Failure(NamedTuple):
    step: str
    message: str
    is_published: bool = False  # the step itself has sent it to the errors topic


class Publication(NamedTuple):
    """A request's result or failure, copied out of the pool and ready to send."""

    owner: str  # the model or the pipeline
    topic: str  # its outputs
    record: Record
    failure: Failure | None = None
    copies_errors: bool = False  # an error goes to `topic` too, after the errors topic


@dataclass
class ResultPublisher:
    _clients: Clients
    _producer: RecordProducer
    _names: TopicNames
    _carries_steps: bool

    async def of_model(
        self, model: str, labels: Record, response: Packet, encoding: Encoding = Encoding.PROTO
    ) -> Publication:
        """`labels` is a record with the key and the headers to use, and no value."""
        publication = Publication(model, self._names.model(model, OUTPUTS), labels)
        if response.code is not Code.OK:
            return publication._replace(failure=Failure(model, response.message))
        return await _with_value(publication, response, encoding)

    async def of_pipeline(
        self, pipeline: Pipeline, labels: Record, result: Packet, encoding: Encoding
    ) -> Publication:
        topic = self._names.pipeline(pipeline.name, OUTPUTS)
        publication = Publication(pipeline.name, topic, labels, copies_errors=True)
        if result.code is not Code.OK:
            return publication._replace(failure=self._failure_of(pipeline, result))
        return await _with_value(publication, result.replace(model=""), encoding)

    async def publish(self, publication: Publication) -> None:
        """Returns once it is acknowledged. A result that cannot be sent becomes an error."""
        failure = publication.failure
        if failure is None:
            try:
                await self._producer.send(publication.topic, publication.record)
                return
            except UnsendableError as error:
                failure = Failure(publication.owner, f"cannot send the result: {error}")
        choices = _error_records(publication.record, failure)
        # Every such record would be refused alike, so the fault is in the topic's settings.
        while not failure.is_published and not await self._send_first(self._names.errors, choices):
            await asyncio.sleep(_RETRY_S)
        if publication.copies_errors:
            await self._send_first(publication.topic, choices)

    def _failure_of(self, pipeline: Pipeline, result: Packet) -> Failure:
        step, _, message = result.message.partition(" : ")
        if result.code is not Code.STEP_FAILED or all(one.name != step for one in pipeline.steps):
            return Failure(pipeline.name, result.message.removeprefix(f"{pipeline.name} : "))
        gave_no_output = message.startswith(f"in pipeline '{pipeline.name}', ")
        reports_itself = self._carries_steps or step in pipeline.side_steps()
        return Failure(step, message, is_published=reports_itself and not gave_no_output)

    async def _send_first(self, topic: str, choices: Sequence[Record]) -> bool:
        for record in choices:
            try:
                await self._producer.send(topic, record)
                return True
            except UnsendableError as error:
                if record is choices[-1]:
                    self._clients.warn("unsendable", f"cannot report an error: {error}")
        return False


async def _with_value(publication: Publication, result: Packet, encoding: Encoding) -> Publication:
    try:
        value = await codecs.encode_response(result, encoding)
    except Error as error:
        failure = Failure(publication.owner, f"cannot write the result: {error.args[1]}")
        return publication._replace(failure=failure)
    return publication._replace(record=publication.record._replace(value=value))


def _error_records(labels: Record, failure: Failure) -> list[Record]:
    """The whole error, and a small one to send if that is refused."""
    text = failure.message[:_MAX_MESSAGE_CHARS].encode(errors="backslashreplace")
    kept = {name: value for name in _KEPT_HEADERS if (value := labels.header(name)) is not None}
    small = Record(
        (labels.key or b"")[:_MAX_LABEL_BYTES],
        [(name, value[:_MAX_LABEL_BYTES]) for name, value in kept.items()],
        failure.message[:_MAX_LABEL_BYTES].encode(errors="backslashreplace"),
    )
    whole = labels._replace(value=text)
    return [one.with_header(records.FAILED_STEP, failure.step.encode()) for one in (whole, small)]
