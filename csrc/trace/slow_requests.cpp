#include "trace/slow_requests.h"

#include <algorithm>
#include <iterator>

namespace pyruntime {
namespace {

TraceRecord timing_only(const TraceRecord& record) {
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

}  // namespace

void SlowRequests::offer(const TraceRecord& record) {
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

std::optional<TraceRecord> SlowRequests::of(const std::string& model, std::int64_t version) const {
  const std::lock_guard lock(mutex_);
  const auto found = slowest_.find({model, version});
  if (found == slowest_.end()) return std::nullopt;
  return timing_only(found->second.record);
}

}  // namespace pyruntime
