"""Turns responses and failures into records, and sees them onto their topics."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from pyruntime._core import Code, Error, Packet
from pyruntime.graphs import codecs
from pyruntime.graphs.codecs import Encoding
from pyruntime.integrations.kafka import records
from pyruntime.integrations.kafka.clients import Clients
from pyruntime.integrations.kafka.records import Record, TopicNames
from pyruntime.integrations.kafka.sender import Sender, Unsendable
from pyruntime.integrations.seldon import flow
from pyruntime.integrations.seldon.pipeline import OUTPUTS, Pipeline

_MAX_MESSAGE_CHARS = 16 << 10
_RETRY_S = 1.0
# What an error keeps of a record whose own key and headers leave no room for it.
_MAX_LABEL_BYTES = 256
_LABELS = (records.PIPELINE, records.VERSION, records.REQUEST_ID, records.CALL)


class Failure(NamedTuple):
    step: str
    message: str
    is_reported: bool = False  # the errors topic has it from the step itself


class Report(NamedTuple):
    """What came of a request, out of the pool and ready to send."""

    owner: str  # the model or the pipeline
    topic: str  # its outputs
    record: Record
    failure: Failure | None = None
    repeats_errors: bool = False  # on `topic`, after the errors topic


class Publisher:
    def __init__(
        self, clients: Clients, sender: Sender, names: TopicNames, carries_steps: bool
    ) -> None:
        self._clients = clients
        self._sender = sender
        self._names = names
        self._carries_steps = carries_steps

    async def of_model(
        self, model: str, like: Record, response: Packet, encoding: Encoding = Encoding.PROTO
    ) -> Report:
        """`like` has the key and the headers."""
        report = Report(model, self._names.model(model, OUTPUTS), like._replace(value=b""))
        if response.code is not Code.OK:
            return report._replace(failure=Failure(model, response.message))
        return await _with_value(report, response, encoding)

    async def of_pipeline(
        self, pipeline: Pipeline, like: Record, result: Packet, encoding: Encoding = Encoding.PROTO
    ) -> Report:
        topic = self._names.pipeline(pipeline.name, OUTPUTS)
        report = Report(pipeline.name, topic, like._replace(value=b""), repeats_errors=True)
        if result.code is not Code.OK:
            return report._replace(failure=self._blame(pipeline, result))
        return await _with_value(report, result.replace(model=""), encoding)

    async def publish(self, report: Report) -> None:
        """Returns once it is acknowledged. A result that cannot be sent becomes an error."""
        failure = report.failure
        if failure is None:
            try:
                await self._sender.send(report.topic, report.record)
                return
            except Unsendable as error:
                failure = Failure(report.owner, f"cannot send the result: {error}")
        choices = _error_records(report.record, failure)
        # Every such record would be refused alike, so the fault is in the topic's settings.
        while not failure.is_reported and not await self._send_first(self._names.errors, choices):
            await asyncio.sleep(_RETRY_S)
        if report.repeats_errors:
            await self._send_first(report.topic, choices)

    def _blame(self, pipeline: Pipeline, result: Packet) -> Failure:
        step, _, message = result.message.partition(" : ")
        if result.code is not Code.STEP_FAILED or all(one.name != step for one in pipeline.steps):
            return Failure(pipeline.name, result.message.removeprefix(f"{pipeline.name} : "))
        went_quiet = message.startswith(f"in pipeline '{pipeline.name}', ")
        reports_itself = self._carries_steps or step in flow.side_steps(pipeline)
        return Failure(step, message, is_reported=reports_itself and not went_quiet)

    async def _send_first(self, topic: str, choices: Sequence[Record]) -> bool:
        for record in choices:
            try:
                await self._sender.send(topic, record)
                return True
            except Unsendable as error:
                if record is choices[-1]:
                    self._clients.warn("unsendable", f"cannot report an error: {error}")
        return False


async def _with_value(report: Report, response: Packet, encoding: Encoding) -> Report:
    try:
        value = await codecs.encode_response(response, encoding)
    except Error as error:
        failure = Failure(report.owner, f"cannot write the result: {error.args[1]}")
        return report._replace(failure=failure)
    return report._replace(record=report.record._replace(value=value))


def _error_records(like: Record, failure: Failure) -> list[Record]:
    """The whole error, and a small one to send if that is refused."""
    text = failure.message[:_MAX_MESSAGE_CHARS].encode(errors="backslashreplace")
    labels = [(name, value) for name in _LABELS if (value := like.header(name)) is not None]
    small = Record(
        (like.key or b"")[:_MAX_LABEL_BYTES],
        [(name, value[:_MAX_LABEL_BYTES]) for name, value in labels],
        failure.message[:_MAX_LABEL_BYTES].encode(errors="backslashreplace"),
    )
    step = failure.step.encode()
    return [
        one.with_header(records.FAILED_STEP, step) for one in (like._replace(value=text), small)
    ]
