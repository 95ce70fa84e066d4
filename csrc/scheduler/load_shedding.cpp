#include "scheduler/load_shedding.h"

namespace pyruntime {

bool is_head_too_late(const Queue& queue, const Pace& pace, Instant now) {
  const auto& [place, head] = *queue.begin();
  const Instant due = head->request.due;
  if (due == never || queue.size() <= pace.calls_per_batch) return false;
  if (due - now < pace.batches.least()) return true;

  // A queue that dropped only the hopeless would always run a call with no time to spare, which
  // any delay on the way to the client makes late. So if its level has more calls than can be
  // answered in time, and one must go anyway, it is the one that is close to its deadline.
  const Duration batch = pace.batches.median();
  if (due - now >= batch + (due - head->arrived) / 3) return false;
  const auto rounds = static_cast<std::int64_t>(queue.size_at(place.level) /
                                                (pace.calls_per_batch * pace.instances));
  const Instant last_due = queue.last_at(place.level).request.due;
  return last_due > due && last_due - now < batch * rounds;
}

}  // namespace pyruntime
