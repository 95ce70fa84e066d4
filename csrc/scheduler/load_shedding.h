// Which waiting calls to drop, so that an overloaded model spends its time on answers that are
// still wanted when they come.
#pragma once

#include "scheduler/recent_times.h"
#include "scheduler/request_queue.h"

namespace pyruntime {

// How fast a model empties its queue.
struct Pace {
  const RecentTimes& batches;
  std::size_t calls_per_batch;
  std::size_t instances;
};

// Whether to drop the call at the head of the queue. Never, unless another call takes its place in
// the batch: so whatever the estimates say, the model goes on working, and corrects them.
bool is_head_too_late(const Queue& queue, const Pace& pace, Instant now);

}  // namespace pyruntime
