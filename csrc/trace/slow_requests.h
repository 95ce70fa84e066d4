// Keeps each model version's slowest recent request, while the live view is open.
#pragma once

#include <iterator>
#include <map>
#include <mutex>

#include "trace/record.h"

namespace pyruntime {

// It is thread-safe, because whichever thread drops a Recorder last offers its record.
class SlowRequests {
 public:
  static constexpr std::size_t max_calls = 200;  // of one request
  // A request is replaced by a slower one at once, and by any other when it is this old.
  static constexpr Duration lifetime = std::chrono::seconds(15);

  void offer(const TraceRecord& record) {
    const CallRecord& own = record.calls.front();
    const Instant ended = own.stamps.back().at;
    const Duration took = ended - own.stamps.front().at;
    const std::lock_guard lock(mutex_);
    const auto [found, is_new] = slowest_.try_emplace({own.model, own.version});
    Slowest& kept = found->second;
    if (is_new || took > kept.took || ended - kept.ended > lifetime) {
      kept = {took, ended, timing_only(record)};
    }
  }

  // It has no tensors, no request id, and no stamps of single responses.
  std::optional<TraceRecord> of(const std::string& model, std::int64_t version) const {
    const std::lock_guard lock(mutex_);
    const auto found = slowest_.find({model, version});
    if (found == slowest_.end()) return std::nullopt;
    return timing_only(found->second.record);
  }

 private:
  struct Slowest {
    Duration took{};
    Instant ended{};
    TraceRecord record;
  };

  static TraceRecord timing_only(const TraceRecord& record) {
    TraceRecord kept{.transport = record.transport};
    for (const CallRecord& call : record.calls) {
      if (kept.calls.size() == SlowRequests::max_calls) break;
      kept.calls.push_back(
          {call.id, call.parent, call.model, call.version, {}, call.status, call.step});
      std::ranges::copy_if(
          call.stamps, std::back_inserter(kept.calls.back().stamps),
          [](const Timestamp& one) { return one.name != "INFER_RESPONSE_COMPLETE"; });
    }
    return kept;
  }

  mutable std::mutex mutex_;
  std::map<std::pair<std::string, std::int64_t>, Slowest> slowest_;
};

}  // namespace pyruntime
