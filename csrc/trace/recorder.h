// The Trace that records timestamps, and tensors if asked, for one sampled request. The Tracer
// creates it, and the core reports to it on the event loop's thread.
#pragma once

#include <memory>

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
  ~Recorder() override;

  void stamp_transport(std::string_view name, Instant at);

  void on_start(const Call& call) override;
  void on_step(CallId call, std::uint32_t node, const std::string& label) override;
  void on_response(const Call& call, const Response& response, Instant now) override;
  bool has_tensors() const override { return record_.has_tensors; }
  std::string context(CallId call) override;

 private:
  CallRecord* find(CallId call);
  bool try_add_bytes(std::size_t bytes);
  void snapshot(CallRecord& call, std::string_view activity, const Tensors& tensors);

  TraceRecord record_;
  std::shared_ptr<OpenSeries> series_;
  std::shared_ptr<SlowRequests> slow_;
};

}  // namespace pyruntime
