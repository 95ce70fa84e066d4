"""Turns a trace into the live view's waterfall: a bar for each call, in ms from the arrival."""

import time
from collections import defaultdict

import msgspec

from pyruntime.telemetry.tracing.records import Trace, TracedCall


class Bar(msgspec.Struct):
    name: str  # the step's, as in the graph, or else the model's
    model: str
    depth: int
    start_ms: float
    end_ms: float
    compute_ms: tuple[float, float] | None  # when a worker had it; before that, it was queued
    error: str | None


class Waterfall(msgspec.Struct):
    age_s: float
    bars: list[Bar]  # the first is the request's own


def read(line: bytes) -> Waterfall:
    own, *others = msgspec.json.decode(line, type=Trace).calls
    made_by = defaultdict(list)
    for call in others:
        made_by[call.parent_id].append(call)
    bars, waiting = [], [(own, 0)]
    while waiting:
        call, depth = waiting.pop()
        bars.append(_bar(call, depth, own.stamps[0].ns))
        waiting += ((one, depth + 1) for one in reversed(made_by[call.id]))
    return Waterfall((time.monotonic_ns() - own.stamps[-1].ns) / 1e9, bars)


def _bar(call: TracedCall, depth: int, origin_ns: int) -> Bar:
    at = {stamp.name: (stamp.ns - origin_ns) / 1e6 for stamp in call.stamps}
    compute = (at["COMPUTE_START"], at["COMPUTE_END"]) if "COMPUTE_START" in at else None
    start, end = at["REQUEST_START"], max(at.values())
    name = call.step or call.model_name
    return Bar(name, call.model_name, depth, start, end, compute, call.error)
