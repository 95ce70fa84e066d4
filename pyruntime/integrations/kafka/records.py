"""Seldon's conventions for Kafka records: topic names, keys, headers and payload types."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from confluent_kafka import Message

from pyruntime._core import Code, Context, Error, Packet
from pyruntime.graphs import codecs
from pyruntime.graphs.codecs import Encoding
from pyruntime.options.fields import KafkaOptions

PIPELINE = "pipeline"
VERSION = "x-pipeline-version"
REQUEST_ID = "x-request-id"
FAILED_STEP = "seldon-pipeline-errors"
PAYLOAD_TYPE = "seldon-infer-type"
CALL = "pyruntime-call"  # tells apart the calls that one request makes to one model

Headers = Sequence[tuple[str, bytes | None]]

_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")
_LEADING_NUMBER = re.compile(rb"([0-9]{1,9})(?:\.|\Z)")

# An encoding, and whether the payload is a response, whose outputs become the inputs.
_PayloadType = tuple[Encoding, bool]

_PROTO_REQUEST, _PROTO_RESPONSE = (Encoding.PROTO, False), (Encoding.PROTO, True)
_JSON_REQUEST, _JSON_RESPONSE = (Encoding.JSON, False), (Encoding.JSON, True)
_DECLARED: dict[bytes, tuple[_PayloadType, ...]] = {
    b"proto/InferModelRequest": (_PROTO_REQUEST,),
    b"proto/InferModelResponse": (_PROTO_RESPONSE,),
    b"json/inferModelRequest": (_JSON_REQUEST,),
    b"json/inferModelResponse": (_JSON_REQUEST, _JSON_RESPONSE),
}
_OBJECT = re.compile(rb"\s*\{")


class TopicNames:
    def __init__(self, options: KafkaOptions) -> None:
        self._start = f"{options.topic_prefix}.{options.namespace}"
        self.errors = f"{self._start}.errors.errors"

    def pipeline(self, name: str, side: str) -> str:
        return f"{self._start}.pipeline.{name}.{side}"

    def model(self, name: str, side: str) -> str:
        return f"{self._start}.model.{name}.{side}"


def is_topic_name(name: str) -> bool:
    return bool(_TOPIC.fullmatch(name))


class Record(NamedTuple):
    key: bytes | None
    headers: Headers
    value: bytes = b""
    lost_headers: bool = False  # it had some that cannot be read

    @staticmethod
    def of(message: Message) -> Record:
        try:
            headers = message.headers() or ()
        except (UnicodeDecodeError, SystemError):  # a name is not UTF-8, as Kafka requires
            return Record(message.key(), (), lost_headers=True)
        return Record(message.key(), headers, message.value() or b"")  # type: ignore[arg-type]

    @staticmethod
    def of_request(context: Context, pipeline: str) -> Record:
        """The key and headers for what `pipeline` makes of a request, from Kafka or not."""
        headers = [(name.decode(errors="replace"), value) for name, value in context.headers]
        record = Record(context.key or None, headers)
        if context.tracker is None:  # a caller knows its request by the reply's header
            record = record._replace(key=record.header(REQUEST_ID))
        return record.for_pipeline(pipeline)

    @property
    def nbytes(self) -> int:
        headers = sum(len(name) + len(value or b"") for name, value in self.headers)
        return len(self.key or b"") + headers + len(self.value)

    @property
    def named_partition(self) -> int | None:
        """The key's leading number."""
        match = _LEADING_NUMBER.match(self.key or b"")
        return int(match[1]) if match else None

    def header(self, name: str) -> bytes | None:
        return next((value for one, value in reversed(self.headers) if one == name), None)

    def without(self, names: Collection[str]) -> Record:
        return self._replace(headers=[one for one in self.headers if one[0] not in names])

    def with_header(self, name: str, value: bytes) -> Record:
        return self._replace(headers=[*self.without([name]).headers, (name, value)])

    def for_pipeline(self, pipeline: str) -> Record:
        """With the headers that a pipeline puts on every record that it produces."""
        kept = self.without((PIPELINE, VERSION, FAILED_STEP, PAYLOAD_TYPE, CALL)).headers
        return self._replace(headers=[*kept, (PIPELINE, pipeline.encode()), (VERSION, b"1")])

    def context(self) -> Context:
        headers = [(name.encode().lower(), value or b"") for name, value in self.headers]
        return Context().replace(headers=headers, key=self.key or b"")


async def read_request(template: Packet, record: Record, pipeline: str) -> tuple[Packet, Encoding]:
    """Decodes the record's value, and returns the encoding to answer in too. Raises Error."""
    named = [value for name, value in record.headers if name == PIPELINE]
    if pipeline and named and pipeline.encode() not in named:
        other = (named[-1] or b"")[:100].decode(errors="replace")
        raise Error(
            Code.INVALID_ARGUMENT,
            f"the record's header '{PIPELINE}' names {other!r}; "
            f"on this topic it must be {pipeline!r}, or be left out",
        )
    if record.lost_headers:
        raise Error(Code.INVALID_ARGUMENT, "the name of one of the record's headers is not UTF-8")
    if not record.value:
        raise Error(Code.INVALID_ARGUMENT, "the record has no value; expected a ModelInferRequest")
    problems = []
    for encoding, is_response in _payload_types(record):
        try:
            if not is_response:
                return await codecs.decode_request(template, record.value, encoding), encoding
            response = await codecs.decode_response(template, record.value, encoding)
            if response.tensors:
                return response.replace(model="", parameters={}), encoding
        except Error as error:
            problems.append(error.args[1])
    problem = problems[0] if problems else "it has no outputs"
    raise Error(Code.INVALID_ARGUMENT, f"cannot read the record's value: {problem}")


def _payload_types(record: Record) -> tuple[_PayloadType, ...]:
    declared = record.header(PAYLOAD_TYPE)
    if declared is None:
        # Protobuf also starts with "\n{" if the model's name has 123 bytes.
        may_be_json = _OBJECT.match(record.value)
        return (_JSON_REQUEST, _JSON_RESPONSE, _PROTO_REQUEST) if may_be_json else (_PROTO_REQUEST,)
    if declared not in _DECLARED:
        raise Error(
            Code.INVALID_ARGUMENT,
            f"the header {PAYLOAD_TYPE} is {declared[:100].decode(errors='replace')!r}; "
            f"expected one of {b', '.join(_DECLARED).decode()}",
        )
    return _DECLARED[declared]
