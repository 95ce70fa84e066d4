// Decides how much of the queue's head makes the next batch.
//
// 1. A batch is a run of calls from the head, with the same inputs in the same shapes, and no more
//    rows than the model allows.
// 2. Until its oldest call has waited out the delay, the longest run of a preferred size goes.
// 3. Otherwise the whole run goes, once it cannot grow or the delay is over.
#pragma once

#include "scheduler/options.h"
#include "scheduler/request_queue.h"

namespace pyruntime {

struct BatchPlan {
  std::size_t calls = 0;  // zero: none yet
  bool is_full = false;   // later arrivals could not improve it
  Instant retry = never;  // when there is none yet, the end of the delay
};

// Whether two requests have the same inputs, in shapes that can be joined.
bool can_share_batch(const Tensors& first, const Tensors& other, const Signature& signature);

// The queue is not empty.
BatchPlan plan_batch(const RequestQueue& queue, const Signature& signature,
                     const SchedulerOptions& options, Instant now);

}  // namespace pyruntime
