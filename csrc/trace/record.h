// The data of one traced request, and its two output formats. A Recorder fills it in. It shares
// nothing with the core, so the exporter's thread can take it over.
#pragma once

#include "core/request.h"
#include "trace/traceparent.h"

namespace pyruntime {

// Names are those of Triton's trace files, and are literals.
struct Timestamp {
  std::string_view name;
  Instant at;
};

struct TensorSnapshot {
  std::string_view activity;
  Tensor tensor;  // a copy, on the heap
};

// The request's own call, one of its steps, or a call that a model made for it.
struct CallRecord {
  CallId id = 0;
  CallId parent = 0;  // zero for the request's own
  std::string model;
  std::int64_t version = 0;
  std::string request_id;
  Status status{};
  std::string step{};  // its name in the graph that made the call, if one did
  std::vector<Timestamp> stamps{};
  std::vector<TensorSnapshot> tensors{};
};

struct TraceRecord {
  bool has_timestamps = false;
  bool has_tensors = false;
  // OpenTelemetry only. `client.span` is zero if the trace began here.
  TraceParent client{};
  std::string state{};  // the client's tracestate
  SpanId root_span = 0;

  std::vector<Timestamp> transport{};
  std::vector<CallRecord> calls{};  // in the order of their ids
  std::size_t bytes = 0;            // roughly, the memory that all of this takes

  // The root is random, so these ids are as unlikely to collide as random ones.
  SpanId span_of(CallId call) const { return root_span + (2 * call); }
  SpanId compute_span_of(CallId call) const { return span_of(call) + 1; }
};

// The objects that Triton's file has for the trace, with commas between them.
std::string triton_text(const TraceRecord& record);

// One line of JSON, as pyruntime/telemetry/tracing/otlp.py reads it.
std::string spans_text(const TraceRecord& record);

}  // namespace pyruntime
