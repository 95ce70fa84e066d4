"""Reads a record's value as a request, in each of the forms that Seldon takes."""

from __future__ import annotations

import re

from pyruntime._core import Code, Error, Packet
from pyruntime.graphs import codecs
from pyruntime.graphs.codecs import Encoding
from pyruntime.integrations.kafka.records import PAYLOAD_TYPE, Record

_Form = tuple[Encoding, bool]  # and whether it is a response, whose outputs become the inputs

_PROTO_REQUEST, _PROTO_RESPONSE = (Encoding.PROTO, False), (Encoding.PROTO, True)
_JSON_REQUEST, _JSON_RESPONSE = (Encoding.JSON, False), (Encoding.JSON, True)
_DECLARED: dict[bytes, tuple[_Form, ...]] = {
    b"proto/InferModelRequest": (_PROTO_REQUEST,),
    b"proto/InferModelResponse": (_PROTO_RESPONSE,),
    b"json/inferModelRequest": (_JSON_REQUEST,),
    b"json/inferModelResponse": (_JSON_REQUEST, _JSON_RESPONSE),
}
_OBJECT = re.compile(rb"\s*\{")


async def read_request(like: Packet, record: Record) -> tuple[Packet, Encoding]:
    """The encoding is the one to answer in. Raises Error."""
    if record.lost_headers:
        raise Error(Code.INVALID_ARGUMENT, "the name of one of the record's headers is not UTF-8")
    if not record.value:
        raise Error(Code.INVALID_ARGUMENT, "the record has no value; expected a ModelInferRequest")
    problems = []
    for encoding, is_response in _forms(record):
        try:
            if not is_response:
                return await codecs.decode_request(like, record.value, encoding), encoding
            response = await codecs.decode_response(like, record.value, encoding)
            if response.tensors:
                return response.replace(model="", parameters={}), encoding
        except Error as error:
            problems.append(error.args[1])
    problem = problems[0] if problems else "it has no outputs"
    raise Error(Code.INVALID_ARGUMENT, f"cannot read the record's value: {problem}")


def _forms(record: Record) -> tuple[_Form, ...]:
    declared = record.header(PAYLOAD_TYPE)
    if declared is None:
        # Protobuf starts so too, if the model's name has 123 bytes.
        may_be_json = _OBJECT.match(record.value)
        return (_JSON_REQUEST, _JSON_RESPONSE, _PROTO_REQUEST) if may_be_json else (_PROTO_REQUEST,)
    if declared not in _DECLARED:
        raise Error(
            Code.INVALID_ARGUMENT,
            f"the header {PAYLOAD_TYPE} is {declared[:100].decode(errors='replace')!r}; "
            f"expected one of {b', '.join(_DECLARED).decode()}",
        )
    return _DECLARED[declared]
