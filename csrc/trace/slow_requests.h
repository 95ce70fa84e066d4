// Each model version's slowest recent request, for as long as somebody is looking.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "trace/record.h"

namespace pyruntime {

// Any thread may use it, since a record is finished by whichever lets go of it last.
class SlowRequests {
 public:
  static constexpr std::size_t max_calls = 200;  // of one request
  // A request makes way for a slower one at once, and for any other when it is this old.
  static constexpr Duration lifetime = std::chrono::seconds(15);

  void offer(const TraceRecord& record);
  // It has no tensors, no request id, and no stamps of single responses.
  std::optional<TraceRecord> of(const std::string& model, std::int64_t version) const;

 private:
  struct Kept {
    Duration took{};
    Instant ended{};
    TraceRecord record;
  };

  mutable std::mutex mutex_;
  std::map<std::pair<std::string, std::int64_t>, Kept> kept_;
};

}  // namespace pyruntime
