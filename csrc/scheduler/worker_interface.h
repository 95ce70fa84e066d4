// What a scheduler needs of a model instance. A channel stands behind it, or a simulation.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/model.h"

namespace pyruntime {

using BatchId = std::uint64_t;  // never zero

// The most batches that one worker is offered at a time.
inline constexpr std::size_t max_batches_per_worker = 32;

// A sender blocks while the responses that it has sent for a call, and has not been credited for,
// cost this much. It is credited by halves, so a caller that keeps up never blocks it.
inline constexpr std::size_t stream_credit = 32;

// A filler only holds a place in its batch. No call has its id, and its responses are dropped.
inline constexpr CallId first_filler = CallId{1} << 63;
constexpr bool is_filler(CallId call) { return call >= first_filler; }

inline std::size_t stream_cost(const Response& response) {
  std::size_t bytes = 0;
  for (const Tensor& output : response.outputs) bytes += output.data.size();
  return 1 + bytes / (std::size_t{256} << 10);
}

class Worker {
 public:
  // The worker claims its batches, and answers them, in the order offered.
  virtual void offer(BatchId batch, std::span<Call* const> calls) = 0;
  // Takes back a batch and returns true, unless the worker has claimed it.
  virtual bool revoke(BatchId batch) = 0;
  // These two are about a call that the worker has claimed.
  virtual void cancel(CallId call) = 0;
  virtual void credit(CallId call, std::size_t cost) = 0;

 protected:
  ~Worker() = default;
};

struct BatchResult {
  BatchId batch = 0;
  Instant started{};
  Timing timing{};
  // One for each call, in order. None if the model answers it apart from the batch.
  std::vector<std::optional<Response>> responses{};
  std::vector<CallId> rescheduled{};  // of those without: the ones that the model wants again
};

}  // namespace pyruntime
