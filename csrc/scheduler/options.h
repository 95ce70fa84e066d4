// A model's `dynamic_batching` settings, for QueueScheduler. The defaults give Triton's default
// scheduler: one request at a time, in order of arrival.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace pyruntime {

struct QueuePolicy {
  bool delays = false;           // on timeout: move behind the level's other requests, or refuse
  std::uint64_t timeout_us = 0;  // zero: none
  bool allows_override = false;  // a request may shorten a non-zero timeout
  std::uint32_t max_size = 0;    // requests that may wait at this level; zero: any number
};

struct SchedulerOptions {
  bool batches = false;
  std::vector<std::uint32_t> preferred_sizes{};  // in rows; empty: the maximum
  std::uint64_t max_delay_us = 0;                // how long a partial batch may wait to grow
  bool preserves_order = false;                  // across instances
  std::uint64_t priority_levels = 0;             // zero: requests' priorities are ignored
  std::uint64_t default_priority = 0;
  QueuePolicy default_policy{};
  std::map<std::uint64_t, QueuePolicy> policies{};  // by priority level

  std::uint64_t level_for(std::uint64_t priority) const {
    return priority == 0 || priority > priority_levels ? default_priority : priority;
  }
  const QueuePolicy& policy_at(std::uint64_t level) const {
    const auto found = priority_levels == 0 ? policies.end() : policies.find(level);
    return found == policies.end() ? default_policy : found->second;
  }
};

}  // namespace pyruntime
