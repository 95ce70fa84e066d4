// Decides which requests are traced, by each model's trace settings. The engine owns the Tracer. A
// frontend calls `sample` for each request while `is_on`, and keeps the result until it replies.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>

#include "base/time.h"

namespace pyruntime {

class OpenSeries;
class TraceExportQueue;
class Recorder;
class SlowRequests;
class Trace;

enum class Protocol : std::uint8_t { grpc, http };

// How a request came.
struct Arrival {
  Protocol protocol = Protocol::grpc;
  Instant received{};  // before it was decoded: see `Tracer::now_if_on`
  std::string traceparent{};
  std::string tracestate{};
};

struct TraceSetting {
  bool timestamps = false;
  bool tensors = false;
  bool spans = false;       // for OpenTelemetry, which also traces each request with a traceparent
  std::uint32_t rate = 0;   // every how many requests; zero samples none
  std::int64_t count = -1;  // how many more; -1 has no end
  std::uint32_t log_frequency = 0;
};

// A transport's handle on a trace. Dropping it records the reply as sent.
class TransportTrace {
 public:
  TransportTrace(std::shared_ptr<Recorder> recorder, const Arrival& arrival);
  TransportTrace(const TransportTrace&) = delete;
  ~TransportTrace();

  std::shared_ptr<Trace> trace() const;
  // A response is about to be encoded.
  void on_send() { last_send_ = Instant::clock::now(); }

 private:
  std::shared_ptr<Recorder> recorder_;
  bool is_http_;
  Instant last_send_ = never;
};

// An empty model name stands for every model that has no setting of its own.
class Tracer {
 public:
  Tracer();

  // Any thread may ask these two.
  bool is_on() const { return is_on_.load(std::memory_order_relaxed); }
  Instant now_if_on() const { return is_on() ? Instant::clock::now() : Instant{}; }

  void configure(const std::string& model, const TraceSetting& setting);
  void forget(const std::string& model);
  std::int64_t remaining(const std::string& model) { return sampler_for(model).setting.count; }

  // While the live view is watching, every request is timed, whatever the settings say and with no
  // effect on what they record. When it stops, those times are discarded.
  void set_watched(bool is_watched);
  // Null unless it is watched.
  const SlowRequests* slow_requests() const { return slow_requests_.get(); }

  // Null unless the request is traced or watched.
  std::unique_ptr<TransportTrace> sample(const std::string& model, const Arrival& arrival);

  TraceExportQueue& export_queue() { return *export_queue_; }
  // Ends every series, and closes the export queue.
  void close();

 private:
  struct Sampler {
    TraceSetting setting;
    std::shared_ptr<OpenSeries> series;  // null if it will take no more traces
    std::uint64_t requests = 0;

    bool is_due();
  };

  Sampler& sampler_for(const std::string& model);
  // Null if the settings do not trace the request.
  std::shared_ptr<Recorder> recorder_for(Sampler& sampler, const Arrival& arrival);
  void refresh();

  std::atomic<bool> is_on_ = false;
  std::shared_ptr<TraceExportQueue> export_queue_;
  std::shared_ptr<SlowRequests> slow_requests_;
  std::unordered_map<std::string, Sampler> samplers_;
  std::uint64_t last_series_ = 0;
};

}  // namespace pyruntime
