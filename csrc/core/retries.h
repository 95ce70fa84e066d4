// Retries the calls of tracked requests (core/completion_tracker.h) when they fail for a temporary
// reason: the model is unavailable, or its worker died. The core shows it each such call on
// submission, and each response before delivery.
//
// Only the call that failed is repeated, so no earlier step of a graph sees the request twice. It
// is tried again when another call of its model ends, or after `pause`. Each failed try counts in
// the model's statistics.
#pragma once

#include "core/model.h"
#include "core/packet.h"

namespace pyruntime {

class Retries {
 public:
  static constexpr Duration pause = std::chrono::milliseconds(100);
  // A request that was running on this many workers when they died is assumed to be the cause.
  static constexpr int max_worker_deaths = 3;

  explicit Retries(Core& core) : core_(core) {}

  bool is_idle() const { return saved_.empty(); }
  // Saves the request. Call it before validation, which may change the request.
  void on_submit(const Call& call);
  // Returns true if the call is kept for another try. Otherwise its caller gets the response.
  bool hold(Call& call, Response& response);

 private:
  // The parts of a request that a model may consume or overwrite.
  struct SavedRequest {
    Packet parts;
    std::shared_ptr<Packet> packet;
    int worker_deaths = 0;
  };
  struct RetryQueue {
    std::set<CallId> waiting;  // oldest first
    // Calls whose worker died are retried one at a time, so that the culprit fails no others.
    CallId suspect = 0;
    Timer timer;
  };

  bool should_retry(const Call& call, SavedRequest& saved, Status& status);
  void try_after_pause(const Model* model);
  bool try_next(RetryQueue& queue);
  void warn(const Call& call, const Status& status);

  Core& core_;
  std::unordered_map<CallId, SavedRequest> saved_;
  std::unordered_map<const Model*, RetryQueue> queues_;
  Instant next_warning_;
};

}  // namespace pyruntime
