// Decides how much of the queue's head makes the next batch.
//
// 1. A batch is a run of calls from the head, with the same inputs in the same shapes, and no more
//    rows than the model allows.
// 2. Until its oldest call has waited out the delay, the longest run of a preferred size goes.
// 3. Otherwise the whole run goes, once it cannot grow or the delay is over.
#pragma once

#include <algorithm>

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

// Applies rule 1 to requests that are offered in order. `plan_batch` uses it on a model's queue,
// and a worker with fused steps uses it to split a batch for each later step.
class BatchBuilder {
 public:
  BatchBuilder() = default;  // for Cython, which declares a variable before it assigns it
  // Without `has_dynamic_batching`, a batch is a single request.
  BatchBuilder(const Signature& signature, bool has_dynamic_batching)
      : signature_(&signature), max_rows_(has_dynamic_batching ? signature.max_batch_size : 0) {}

  // Adds a request if it fits. The first always does, and its `inputs` must stay alive.
  bool try_add(const Tensors& inputs, std::uint32_t rows) {
    rows = std::max(rows, 1U);
    if (size_ == 0) {
      first_ = &inputs;
    } else if (rows_ + rows > max_rows_ || !can_share_batch(*first_, inputs, *signature_)) {
      return false;
    }
    ++size_;
    rows_ += rows;
    return true;
  }

  std::size_t size() const { return size_; }
  std::size_t rows() const { return rows_; }

 private:
  const Signature* signature_ = nullptr;
  const Tensors* first_ = nullptr;
  std::size_t max_rows_ = 0;
  std::size_t size_ = 0;
  std::size_t rows_ = 0;
};

// The queue is not empty.
BatchPlan plan_batch(const RequestQueue& queue, const Signature& signature,
                     const SchedulerOptions& options, Instant now);

}  // namespace pyruntime
