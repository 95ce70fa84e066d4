// A model's batching options, and Triton's rules for which calls can be joined, and when they go.
//
// 1. A batch is a run of calls with the same inputs in the same shapes, unless those are ragged or
//    padded, and no more rows than the model allows.
// 2. Until its oldest call has waited out the delay, the longest run of a preferred size goes.
// 3. Otherwise the whole run goes, once it cannot grow or the delay is over.
#pragma once

#include "scheduler/request_queue.h"

namespace pyruntime {

struct QueuePolicy {
  bool delays = false;           // on timeout: move behind the level's other requests, or refuse
  std::uint64_t timeout_us = 0;  // zero: none
  bool allows_override = false;  // a request may shorten a non-zero timeout
  std::uint32_t max_size = 0;    // requests that may wait at this level; zero: any number
};

struct PaddedInput {
  std::string name;
  std::size_t axis = 1;  // its only variable one, in the shape that the model sees
};

// The backend pads these inputs to the length of a batch's longest request.
struct Padding {
  std::vector<PaddedInput> inputs{};  // empty: it does not pad
  std::int64_t max_length = 0;        // a longer request joins only its equals; zero: no limit
  std::uint64_t max_tokens = 0;       // rows times length, of several requests; zero: the default
};

// A model's `dynamic_batching` settings. The defaults give Triton's default scheduler: one request
// at a time, in order of arrival.
struct SchedulerOptions {
  bool has_dynamic_batching = false;
  std::vector<std::uint32_t> preferred_sizes{};  // in rows; empty: the maximum
  std::uint64_t max_delay_us = 0;                // how long a partial batch may wait to grow
  bool preserves_order = false;                  // across instances
  std::uint64_t priority_levels = 0;             // zero: requests' priorities are ignored
  std::uint64_t default_priority = 0;
  QueuePolicy default_policy{};
  std::map<std::uint64_t, QueuePolicy> policies{};  // by priority level
  Padding padding{};

  std::uint64_t level_for(std::uint64_t priority) const {
    return priority == 0 || priority > priority_levels ? default_priority : priority;
  }
  const QueuePolicy& policy_at(std::uint64_t level) const {
    const auto found = priority_levels == 0 ? policies.end() : policies.find(level);
    return found == policies.end() ? default_policy : found->second;
  }
};

struct BatchPlan {
  std::size_t calls = 0;  // zero: none yet
  bool is_full = false;   // later arrivals could not improve it
  Instant retry = never;  // when there is none yet, the end of the delay
};

// Whether two requests have the same inputs, in shapes that can be joined.
inline bool can_share_batch(const Tensors& first, const Tensors& other, const Signature& signature,
                            std::span<const PaddedInput> padded = {}) {
  if (signature.is_schemaless) return true;  // only the backend can tell which requests go together
  if (first.size() != other.size()) return false;
  return std::ranges::all_of(first, [&](const Tensor& tensor) {
    const Tensor* twin = find_named(other, tensor.name);
    if (twin == nullptr) return false;
    return std::ranges::equal(std::span(tensor.shape).subspan(1),
                              std::span(twin->shape).subspan(1)) ||
           signature.input(tensor.name)->is_ragged || find_named(padded, tensor.name) != nullptr;
  });
}

// Applies rule 1 to requests that are offered in order. The sequence scheduler uses it on its ready
// steps, and a worker with fused steps uses it to split a batch for each later step.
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

 private:
  const Signature* signature_ = nullptr;
  const Tensors* first_ = nullptr;
  std::size_t max_rows_ = 0;
  std::size_t size_ = 0;
  std::size_t rows_ = 0;
};

// Applies rules 2 and 3 to a run that is not empty. It `is_closed` if a call had to be left out.
inline BatchPlan plan_batch(std::span<Call* const> run, bool is_closed, const Signature& signature,
                            const SchedulerOptions& options, Instant now) {
  if (!options.has_dynamic_batching || !signature.batches()) return {.calls = 1, .is_full = true};

  const auto& preferred = options.preferred_sizes;
  const std::size_t enough =
      preferred.empty() ? signature.max_batch_size : std::ranges::max(preferred);
  std::size_t calls = 0;
  std::size_t rows = 0;
  std::size_t preferred_calls = 0;
  Instant oldest = never;
  for (const Call* call : run) {
    rows += call->weight();
    // Rather than pass every preferred size, stop short of the largest.
    if (rows > enough && preferred_calls == 0) preferred_calls = calls;
    ++calls;
    oldest = std::min(oldest, call->arrived);
    if (std::ranges::count(preferred, rows) != 0) preferred_calls = calls;
  }

  const bool is_full = is_closed || rows >= enough;
  const bool has_delay = options.max_delay_us != 0;
  const Instant due = after(oldest, microseconds(options.max_delay_us));
  const bool is_overdue = has_delay && now >= due;
  if (preferred_calls != 0 && !is_overdue) return {.calls = preferred_calls, .is_full = is_full};
  if (is_full || is_overdue || !has_delay) return {.calls = calls, .is_full = is_full};
  return {.retry = due};
}

}  // namespace pyruntime
