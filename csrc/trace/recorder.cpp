#include "trace/recorder.h"

#include <algorithm>

#include "base/text.h"
#include "codec/json_writer.h"
#include "core/model.h"

namespace pyruntime {
namespace {

// A call's record, with the stamps that it is sure to get.
constexpr std::size_t call_bytes = sizeof(CallRecord) + (8 * sizeof(Timestamp));

void stamp_compute(CallRecord& call, Instant arrived, const Timing& timing, Instant now) {
  const auto stamp = [&](std::string_view name, Instant at) {
    call.stamps.push_back({name, std::min(at, now)});
  };
  Instant at = arrived + timing.queue;
  stamp("COMPUTE_START", at);
  stamp("COMPUTE_INPUT_END", at += timing.compute_input);
  stamp("COMPUTE_OUTPUT_START", at += timing.compute_infer);
  stamp("COMPUTE_END", at + timing.compute_output);
}

}  // namespace

Recorder::~Recorder() {
  if (record_.calls.empty()) return;
  if (slow_) slow_->offer(record_);
  if (series_) series_->post(std::move(record_));
}

void Recorder::stamp_transport(std::string_view name, Instant at) {
  record_.transport.push_back({name, at});
}

void Recorder::on_start(const Call& call) {
  const Request& request = call.request;
  // A request's id is as long as its client likes.
  const std::string_view id = std::string_view(request.context->id).substr(0, 1024);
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

void Recorder::on_step(CallId call, std::uint32_t /*node*/, const std::string& label) {
  if (CallRecord* record = find(call)) record->step = label;
}

void Recorder::on_response(const Call& call, const Response& response, Instant now) {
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

std::string Recorder::context(CallId call) {
  if (record_.root_span == 0) return {};
  const TraceParent parent{record_.client.trace, record_.span_of(call)};
  std::string json = text(R"({"traceparent":")", traceparent_text(parent), "\"");
  if (!record_.state.empty()) put_json(json += R"(,"tracestate":)", record_.state);
  return json + "}";
}

CallRecord* Recorder::find(CallId call) {
  const auto found = std::ranges::lower_bound(record_.calls, call, {}, &CallRecord::id);
  return found != record_.calls.end() && found->id == call ? &*found : nullptr;
}

bool Recorder::try_add_bytes(std::size_t bytes) {
  if (record_.bytes + bytes > max_bytes) return false;
  record_.bytes += bytes;
  return true;
}

// Copies the tensors, because a reference would keep the model from overwriting its input.
void Recorder::snapshot(CallRecord& call, std::string_view activity, const Tensors& tensors) {
  if (!record_.has_tensors) return;
  for (const Tensor& tensor : tensors) {
    const std::size_t bytes = sizeof(TensorSnapshot) + tensor.name.size() + tensor.data.size();
    if (tensor.data.is_on_device() || size_problem(tensor) || !try_add_bytes(bytes)) continue;
    call.tensors.push_back(
        {activity,
         {tensor.name, tensor.type, tensor.shape, Storage().copy(tensor.data.view()), {}}});
  }
}

}  // namespace pyruntime
