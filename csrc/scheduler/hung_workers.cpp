// Measures for how long a worker has only had calls that nobody waits for. The supervisor asks, and
// replaces a worker that seems to hang.
#include <algorithm>

#include "scheduler/scheduler.h"

namespace pyruntime {

Duration Scheduler::time_abandoned(const Worker& worker, Instant now) {
  Instance& instance = *instance_of(worker);
  if (!is_abandoned(instance)) {
    instance.abandoned_since = never;
    return {};
  }
  // If it has begun or ended a batch since the last look, somebody may have waited in between.
  if (instance.abandoned_since == never || instance.abandoned_since < instance.busy_since) {
    instance.abandoned_since = now;
  }
  return now - instance.abandoned_since;
}

bool Scheduler::is_abandoned(const Instance& instance) const {
  // Without a batch it may still have open streams, but idle sequences would lose their state.
  if (instance.batches.empty() && (instance.open_calls == 0 || is_stateful())) return false;
  return std::ranges::none_of(entries_, [&](const auto& entry) {
    return Core::is_awaited(*entry.second.call) && would_fail_with(entry.second, instance);
  });
}

bool Scheduler::would_fail_with(const QueueEntry& entry, const Instance& instance) const {
  if (needs_state_of(entry, instance)) return true;
  if (entry.instance != &instance) return false;
  // A batch that was offered ahead has not been claimed, and would go to another worker.
  return is_in_oldest_batch(entry) ||
         std::ranges::none_of(instance.batches, [&](const Batch& batch) {
           return std::ranges::count(batch.calls, entry.call->id) != 0;
         });
}

}  // namespace pyruntime
