"""A trace as the core prints it, in one line of JSON. otlp.py and the live view decode it."""

import msgspec


class Timestamp(msgspec.Struct):
    name: str
    ns: int  # on the monotonic clock


class TracedCall(msgspec.Struct):
    id: int
    model_name: str
    model_version: int
    span: int
    compute_span: int
    error: str | None
    stamps: list[Timestamp]
    request_id: str = ""
    parent_id: int = 0
    step: str = ""  # its name in the graph that made the call


class Trace(msgspec.Struct):
    trace: str
    client_span: int  # zero if the trace began here
    state: str
    span: int
    stamps: list[Timestamp]
    calls: list[TracedCall]
