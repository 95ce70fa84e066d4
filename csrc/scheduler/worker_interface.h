// The interface through which a scheduler gives batches to one model instance, and the result that
// comes back. ipc/worker_link.h implements it for a worker process, and the tests simulate it.
#pragma once

#include "core/model.h"

namespace pyruntime {

using BatchId = std::uint64_t;  // never zero

// The most batches that one worker is offered at a time.
inline constexpr std::size_t max_batches_per_worker = 32;

// Flow control for streams. A sender blocks once its uncredited responses for one call cost this
// much. Credit is returned when half is used, so a caller that keeps up never blocks it.
inline constexpr std::size_t stream_credit = 32;

// A filler is a dummy request for an idle slot of a sequence batch. Its responses are dropped.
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
  // One for each call, in order. It is empty if the model answers that call separately.
  std::vector<std::optional<Response>> responses{};
  std::vector<CallId> rescheduled{};  // unanswered calls that the model wants to get again
};

}  // namespace pyruntime
