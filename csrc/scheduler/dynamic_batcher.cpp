#include "scheduler/dynamic_batcher.h"

#include <algorithm>

namespace pyruntime {

bool can_share_batch(const Tensors& first, const Tensors& other, const Signature& signature) {
  if (signature.is_schemaless) return true;  // only the backend can tell which requests go together
  if (first.size() != other.size()) return false;
  return std::ranges::all_of(first, [&](const Tensor& tensor) {
    const auto twin = std::ranges::find(other, tensor.name, &Tensor::name);
    if (twin == other.end()) return false;
    return std::ranges::equal(std::span(tensor.shape).subspan(1),
                              std::span(twin->shape).subspan(1)) ||
           signature.input(tensor.name)->is_ragged;
  });
}

BatchPlan plan_batch(const RequestQueue& queue, const Signature& signature,
                     const SchedulerOptions& options, Instant now) {
  if (!options.batches || !signature.batches()) return {.calls = 1, .is_full = true};

  const auto& preferred = options.preferred_sizes;
  const std::size_t enough =
      preferred.empty() ? signature.max_batch_size : std::ranges::max(preferred);
  BatchBuilder batch(signature, options.batches);
  std::size_t preferred_calls = 0;
  bool is_closed = false;
  Instant oldest = never;
  for (const auto& [position, call] : queue) {
    // Rather than pass every preferred size, stop short of the largest.
    if (batch.rows() + call->weight() > enough && preferred_calls == 0) {
      preferred_calls = batch.size();
    }
    is_closed = !batch.try_add(call->request.inputs, call->rows);
    if (is_closed) break;
    oldest = std::min(oldest, call->arrived);
    if (std::ranges::count(preferred, batch.rows()) != 0) preferred_calls = batch.size();
  }

  const bool is_full = is_closed || batch.rows() >= enough;
  const bool has_delay = options.max_delay_us != 0;
  const Instant due = after(oldest, microseconds(options.max_delay_us));
  const bool is_overdue = has_delay && now >= due;
  if (preferred_calls != 0 && !is_overdue) return {.calls = preferred_calls, .is_full = is_full};
  if (is_full || is_overdue || !has_delay) return {.calls = batch.size(), .is_full = is_full};
  return {.retry = due};
}

}  // namespace pyruntime
