#include "trace/tracer.h"

#include <unistd.h>

#include "trace/recorder.h"

namespace pyruntime {
namespace {

// The standard asks that 512 characters be passed on, and allows only printable ones.
bool is_valid_tracestate(std::string_view state) {
  return state.size() <= 512 &&
         std::ranges::all_of(state, [](char one) { return one >= ' ' && one <= '~'; });
}

void assign_trace_ids(TraceRecord& record, const std::optional<TraceParent>& client,
                      std::string_view state) {
  std::array<std::uint64_t, 3> random{};
  invariant(getentropy(random.data(), sizeof random) == 0);
  record.client = client.value_or(TraceParent{.trace = {random[0], random[1]}});
  if (client && is_valid_tracestate(state)) record.state = state;
  record.root_span = (random[2] / 2) + 1;  // so that no span's id wraps to zero
}

}  // namespace

TransportTrace::TransportTrace(std::shared_ptr<Recorder> recorder, const Arrival& arrival)
    : recorder_(std::move(recorder)), is_http_(arrival.protocol == Protocol::http) {
  const Instant now = Instant::clock::now();
  const Instant received = arrival.received == Instant{} ? now : arrival.received;
  recorder_->stamp_transport(is_http_ ? "HTTP_RECV_START" : "GRPC_WAITREAD_START", received);
  recorder_->stamp_transport(is_http_ ? "HTTP_RECV_END" : "GRPC_WAITREAD_END", now);
}

TransportTrace::~TransportTrace() {
  const Instant now = Instant::clock::now();
  recorder_->stamp_transport(is_http_ ? "HTTP_SEND_START" : "GRPC_SEND_START",
                             std::min(last_send_, now));
  recorder_->stamp_transport(is_http_ ? "HTTP_SEND_END" : "GRPC_SEND_END", now);
}

std::shared_ptr<Trace> TransportTrace::trace() const { return recorder_; }

Tracer::Tracer()
    : export_queue_(std::make_shared<TraceExportQueue>()), samplers_{{"", Sampler{}}} {}

void Tracer::configure(const std::string& model, const TraceSetting& setting) {
  Sampler& sampler = samplers_[model] = {setting, nullptr};
  if ((setting.timestamps || setting.tensors) && (setting.count != 0 || setting.spans)) {
    sampler.series = std::make_shared<OpenSeries>(
        export_queue_, TraceSeries{++last_series_, setting.log_frequency, setting.count >= 0});
  }
  refresh();
}

void Tracer::forget(const std::string& model) {
  if (!model.empty()) samplers_.erase(model);
  refresh();
}

bool Tracer::Sampler::is_due() {
  if (setting.rate == 0 || setting.count == 0 || ++requests % setting.rate != 0) return false;
  if (setting.count > 0) --setting.count;
  return true;
}

std::unique_ptr<TransportTrace> Tracer::sample(const std::string& model, const Arrival& arrival) {
  auto recorder = recorder_for(sampler_for(model), arrival);
  if (!recorder && slow_requests_)
    recorder = std::make_shared<Recorder>(TraceRecord{}, nullptr, slow_requests_);
  return recorder ? std::make_unique<TransportTrace>(std::move(recorder), arrival) : nullptr;
}

std::shared_ptr<Recorder> Tracer::recorder_for(Sampler& sampler, const Arrival& arrival) {
  const TraceSetting& setting = sampler.setting;
  if (sampler.series == nullptr) return nullptr;
  const auto client = setting.spans ? parse_traceparent(arrival.traceparent) : std::nullopt;
  // A client that has a trace has decided already, for every service that the trace reaches.
  if (!(client ? client->is_sampled : sampler.is_due())) return nullptr;

  TraceRecord record{.has_timestamps = setting.timestamps, .has_tensors = setting.tensors};
  if (setting.spans) assign_trace_ids(record, client, arrival.tracestate);
  auto recorder = std::make_shared<Recorder>(std::move(record), sampler.series, slow_requests_);
  if (setting.count == 0 && !setting.spans) {
    std::exchange(sampler.series, nullptr)->complete();
    refresh();
  }
  return recorder;
}

void Tracer::set_watched(bool is_watched) {
  if (is_watched == (slow_requests_ != nullptr)) return;
  slow_requests_ = is_watched ? std::make_shared<SlowRequests>() : nullptr;
  refresh();
}

void Tracer::close() {
  for (auto& [model, sampler] : samplers_) sampler.series = nullptr;
  refresh();
  export_queue_->close();
}

Tracer::Sampler& Tracer::sampler_for(const std::string& model) {
  const auto own = samplers_.find(model);
  return own != samplers_.end() ? own->second : samplers_.at("");
}

void Tracer::refresh() {
  is_on_ = slow_requests_ != nullptr ||
           std::ranges::any_of(samplers_, [](auto& one) { return one.second.series != nullptr; });
}

}  // namespace pyruntime
