// The Trace that records timestamps, and tensors if asked, for one sampled request. The Tracer
// creates it, and the core reports to it on the event loop's thread.
#pragma once

#include "base/text.h"
#include "codec/json_writer.h"
#include "core/model.h"
#include "core/trace.h"
#include "trace/export_queue.h"
#include "trace/slow_requests.h"

namespace pyruntime {

// Shared by a sampler and its unfinished traces. The series ends when the last of them drops it.
class OpenSeries {
 public:
  OpenSeries(std::shared_ptr<TraceExportQueue> export_queue, TraceSeries series)
      : export_queue_(std::move(export_queue)), series_(series) {}
  OpenSeries(const OpenSeries&) = delete;
  OpenSeries& operator=(const OpenSeries&) = delete;
  ~OpenSeries() {
    if (has_posted_) export_queue_->post({series_, std::nullopt});
  }

  void complete() { series_.is_complete = true; }
  void post(TraceRecord record) {
    has_posted_ = true;
    export_queue_->post({series_, std::move(record)});
  }

 private:
  std::shared_ptr<TraceExportQueue> export_queue_;
  TraceSeries series_;
  bool has_posted_ = false;
};

// It exports its record when it is destroyed: once the transport and every call have dropped it.
class Recorder final : public Trace {
 public:
  // Past this a record gains no more tensors, responses or calls.
  static constexpr std::size_t max_bytes = 64 << 20;

  // Either of the record's two destinations may be null.
  Recorder(TraceRecord record, std::shared_ptr<OpenSeries> series,
           std::shared_ptr<SlowRequests> slow)
      : record_(std::move(record)), series_(std::move(series)), slow_(std::move(slow)) {}

  ~Recorder() override {
    if (record_.calls.empty()) return;
    if (slow_) slow_->offer(record_);
    if (series_) series_->post(std::move(record_));
  }

  void stamp_transport(std::string_view name, Instant at) {
    record_.transport.push_back({name, at});
  }

  void on_start(const Call& call) override {
    const Request& request = call.request;
    // A request's id is as long as its client likes.
    const std::string_view id = std::string_view(request.context->id).substr(0, 1024);
    // The call's record, with the stamps that it is sure to get.
    constexpr std::size_t call_bytes = sizeof(CallRecord) + (8 * sizeof(Timestamp));
    const bool has_known_parent = record_.calls.empty() || find(request.parent) != nullptr;
    if (!series_ && record_.calls.size() == SlowRequests::max_calls) return;
    if (!has_known_parent || !try_add_bytes(call_bytes + id.size())) return;
    // One whose inputs had to leave a GPU may start after a later one.
    const auto position = std::ranges::lower_bound(record_.calls, call.id, {}, &CallRecord::id);
    CallRecord& record =
        *record_.calls.insert(position, CallRecord{call.id, request.parent, call.model->name(),
                                                   call.model->version(), std::string(id)});
    record.stamps = {{"REQUEST_START", call.arrived}, {"QUEUE_START", call.arrived}};
    snapshot(record, "TENSOR_QUEUE_INPUT", request.inputs);
  }

  void on_step(CallId call, std::uint32_t /*node*/, const std::string& label) override {
    if (CallRecord* record = find(call)) record->step = label;
  }

  void on_response(const Call& call, const Response& response, Instant now) override {
    CallRecord* record = find(call.id);
    if (record == nullptr) return;
    if (record->status.ok() && !response.status.ok()) {
      record->status = {response.status.code, response.status.message.substr(0, 4096)};
      record_.bytes += record->status.message.size();
    }
    snapshot(*record, "TENSOR_BACKEND_OUTPUT", response.outputs);
    if (series_ && record->parent == 0 && try_add_bytes(sizeof(Timestamp))) {
      record->stamps.push_back({"INFER_RESPONSE_COMPLETE", now});
    }
    if (!response.is_final) return;
    // A graph's timing is the sum of its steps', which have stamps of their own.
    if (!call.model->is_graph() && response.timing.compute_infer != Duration{}) {
      stamp_compute(*record, call.arrived, response.timing, now);
    }
    record->stamps.push_back({"REQUEST_END", now});
  }

  bool has_tensors() const override { return record_.has_tensors; }

  std::string context(CallId call) override {
    if (record_.root_span == 0) return {};
    const TraceParent parent{record_.client.trace, record_.span_of(call)};
    std::string json = text(R"({"traceparent":")", traceparent_text(parent), "\"");
    if (!record_.state.empty()) put_json(json += R"(,"tracestate":)", record_.state);
    return json + "}";
  }

 private:
  CallRecord* find(CallId call) {
    const auto found = std::ranges::lower_bound(record_.calls, call, {}, &CallRecord::id);
    return found != record_.calls.end() && found->id == call ? &*found : nullptr;
  }

  bool try_add_bytes(std::size_t bytes) {
    if (record_.bytes + bytes > max_bytes) return false;
    record_.bytes += bytes;
    return true;
  }

  // Copies the tensors, because a reference would keep the model from overwriting its input.
  void snapshot(CallRecord& call, std::string_view activity, const Tensors& tensors) {
    if (!record_.has_tensors) return;
    for (const Tensor& tensor : tensors) {
      const std::size_t bytes = sizeof(TensorSnapshot) + tensor.name.size() + tensor.data.size();
      if (tensor.data.is_on_device() || size_problem(tensor) || !try_add_bytes(bytes)) continue;
      call.tensors.push_back(
          {activity, {tensor.name, tensor.type, tensor.shape, Storage().copy(tensor.data.view())}});
    }
  }

  static void stamp_compute(CallRecord& call, Instant arrived, const Timing& timing, Instant now) {
    const auto stamp = [&](std::string_view name, Instant at) {
      call.stamps.push_back({name, std::min(at, now)});
    };
    Instant at = arrived + timing.queue;
    stamp("COMPUTE_START", at);
    stamp("COMPUTE_INPUT_END", at += timing.compute_input);
    stamp("COMPUTE_OUTPUT_START", at += timing.compute_infer);
    stamp("COMPUTE_END", at + timing.compute_output);
  }

  TraceRecord record_;
  std::shared_ptr<OpenSeries> series_;
  std::shared_ptr<SlowRequests> slow_;
};

}  // namespace pyruntime
