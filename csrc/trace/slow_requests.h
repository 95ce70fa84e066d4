// Keeps each model version's slowest recent request, while the live view is open.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "trace/record.h"

namespace pyruntime {

// It is thread-safe, because whichever thread drops a Recorder last offers its record.
class SlowRequests {
 public:
  static constexpr std::size_t max_calls = 200;  // of one request
  // A request is replaced by a slower one at once, and by any other when it is this old.
  static constexpr Duration lifetime = std::chrono::seconds(15);

  void offer(const TraceRecord& record);
  // It has no tensors, no request id, and no stamps of single responses.
  std::optional<TraceRecord> of(const std::string& model, std::int64_t version) const;

 private:
  struct Slowest {
    Duration took{};
    Instant ended{};
    TraceRecord record;
  };

  mutable std::mutex mutex_;
  std::map<std::pair<std::string, std::int64_t>, Slowest> slowest_;
};

}  // namespace pyruntime
