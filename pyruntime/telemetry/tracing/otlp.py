"""The process that exports traces to an OpenTelemetry collector.

The SDK is all Python, and in the server it would keep the GIL from the loop. The first line of the
input is the settings, and each later line is a trace. The end of the input flushes and exits.
"""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags, TraceState

from pyruntime.options.fields import TraceOptions
from pyruntime.telemetry.tracing.records import Timestamp, Trace, TracedCall

# Triton's names, by which users' queries find the spans.
_SERVICE = "triton-inference-server"
_SCOPE = InstrumentationScope("triton-server")


def _spans(trace: Trace, resource: Resource) -> Iterator[ReadableSpan]:
    epoch_ns = time.time_ns() - time.monotonic_ns()
    state = TraceState.from_header([trace.state])
    sampled = TraceFlags(TraceFlags.SAMPLED)

    def context(span_id: int) -> SpanContext:
        is_remote = span_id == trace.client_span
        return SpanContext(int(trace.trace, 16), span_id, is_remote, sampled, state)

    def span(
        name: str,
        span_id: int,
        parent: int,
        stamps: Sequence[Timestamp],
        error: str | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> ReadableSpan:
        times = sorted((stamp.ns + epoch_ns, stamp.name) for stamp in stamps)
        return ReadableSpan(
            name,
            context(span_id),
            context(parent) if parent else None,
            resource,
            attributes,
            events=[Event(event, timestamp=at) for at, event in times],
            kind=SpanKind.SERVER,
            status=Status() if error is None else Status(StatusCode.ERROR, error),
            start_time=times[0][0],
            end_time=times[-1][0],
            instrumentation_scope=_SCOPE,
        )

    yield span("InferRequest", trace.span, trace.client_span, trace.stamps, trace.calls[0].error)
    spans = {0: trace.span} | {call.id: call.span for call in trace.calls}
    for call in trace.calls:
        compute = [stamp for stamp in call.stamps if stamp.name.startswith("COMPUTE_")]
        own = [stamp for stamp in call.stamps if stamp not in compute]
        parent = spans[call.parent_id]
        yield span(call.model_name, call.span, parent, own, call.error, _attributes(call))
        if compute:
            yield span("compute", call.compute_span, call.span, compute)


def _attributes(call: TracedCall) -> dict[str, Any]:
    return {
        "triton.model_name": call.model_name,
        "triton.model_version": call.model_version,
        "triton.trace_id": call.id,
        "triton.trace_parent_id": call.parent_id,
    } | ({"triton.request_id": call.request_id} if call.request_id else {})


def _processor(options: TraceOptions) -> BatchSpanProcessor:
    url, queue_size = options.url, options.bsp_max_queue_size
    batch_size = options.bsp_max_export_batch_size
    if queue_size is not None and (batch_size or 512) > queue_size:
        batch_size = queue_size  # the SDK refuses a larger one, even its own default
    return BatchSpanProcessor(
        OTLPSpanExporter(endpoint=url if url is None or "://" in url else f"http://{url}"),
        max_queue_size=queue_size,
        schedule_delay_millis=options.bsp_schedule_delay_ms,
        max_export_batch_size=batch_size,
    )


def main() -> None:
    logging.basicConfig(format="%(message)s")
    options = msgspec.json.decode(sys.stdin.buffer.readline(), type=TraceOptions)
    from_environment = OTELResourceDetector().detect().attributes
    resource = Resource.create({SERVICE_NAME: _SERVICE, **from_environment, **options.resource})
    processor = _processor(options)
    for line in sys.stdin.buffer:
        for span in _spans(msgspec.json.decode(line, type=Trace), resource):
            processor.on_end(span)
    processor.shutdown()  # type: ignore[no-untyped-call, unused-ignore]


if __name__ == "__main__":
    main()
