// Slows a graph whose intermediate tensors are about to exceed the memory limit.
//
// The AdmissionQueue judges by earlier executions, and later ones may grow far more. So near the
// limit, a step that has ever returned more bytes than it took runs only for the oldest execution
// that has a call open. That one waits for no other, so the graph always advances.
#include "core/connection_quota.h"
#include "graph/graph_scheduler.h"

namespace pyruntime {

bool GraphScheduler::GrowthThrottle::delays(std::uint64_t execution) {
  const MemoryLimiter& limiter = *scheduler->core().memory_limiter();
  const std::size_t share = limiter.limit / 16;
  if (!has_grown || limiter.bytes <= limiter.limit - share ||
      scheduler->model_quota()->bytes() <= share) {
    return false;
  }
  return execution > scheduler->unthrottled_execution();
}

CallId GraphScheduler::unthrottled_execution() {
  if (std::exchange(oldest_found_at_, core().now()) == core().now()) return oldest_execution_;
  const GraphExecution* oldest = nullptr;
  for (const auto& [id, execution] : executions_) {
    if (execution.is_admitted_and_calling() && (oldest == nullptr || id < oldest->id()))
      oldest = &execution;
  }
  if (oldest == nullptr) return oldest_execution_ = 0;
  // Finishing an execution frees nothing if its client does not read the answer.
  const MemoryLimiter& limiter = *core().memory_limiter();
  const std::shared_ptr<Throttle>& throttle = core().find(oldest->id())->request.throttle;
  ConnectionQuota* connection = throttle ? throttle->connection() : nullptr;
  if (connection != nullptr && connection->is_exceeded() && limiter.bytes > limiter.limit / 8 * 9) {
    connection->report_blocking_others();
    return oldest_execution_ = 0;
  }
  return oldest_execution_ = oldest->id();
}

void GraphExecution::throttle(NodeIndex index, Request& step) const {
  if (step.is_side_work || scheduler_.states_[index].batcher) return;
  // An execution that waits for a batch to fill, here or in a nested pipeline, needs later ones.
  if (needs_admission_ && !scheduler_.has_batches_ && scheduler_.pipeline_steps_.empty()) {
    step.throttle = {call_->model, &scheduler_.states_[index].growth};
    step.rank = id_;
  } else if (!needs_admission_ && graph_.rules().max_calls_per_step == 0) {
    // The execution did not go through admission, so its steps carry its client's throttle.
    step.throttle = call_->request.throttle;
    step.rank = call_->request.rank;
  }
}

}  // namespace pyruntime
