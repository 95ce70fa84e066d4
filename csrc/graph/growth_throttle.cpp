// The AdmissionQueue judges by earlier runs, and later ones may grow far more. So when the bound is
// nearly reached, a step that has ever given more than it took runs only for the oldest run that
// has a call open. That run waits for no other, so the graph always advances.
#include "core/connection_quota.h"
#include "graph/graph_scheduler.h"

namespace pyruntime {

bool GraphScheduler::GrowthThrottle::holds(std::uint64_t run) {
  const MemoryLimiter& memory_limiter = *graph_scheduler->core().memory_limiter();
  const std::size_t share = memory_limiter.limit / 16;
  if (!has_grown || memory_limiter.bytes <= memory_limiter.limit - share ||
      graph_scheduler->model_quota()->bytes() <= share) {
    return false;
  }
  return run > graph_scheduler->last_run_to_go_on();
}

CallId GraphScheduler::last_run_to_go_on() {
  if (std::exchange(oldest_run_found_, core().now()) == core().now()) return oldest_run_;
  const GraphExecution* oldest = nullptr;
  for (const auto& [id, run] : runs_) {
    if (run.is_calling_from_line() && (oldest == nullptr || id < oldest->id())) oldest = &run;
  }
  if (oldest == nullptr) return oldest_run_ = 0;
  // Finishing a run frees nothing if its answer goes unread.
  const MemoryLimiter& memory_limiter = *core().memory_limiter();
  const std::shared_ptr<Throttle>& throttle = core().find(oldest->id())->request.throttle;
  ConnectionQuota* connection = throttle ? throttle->connection() : nullptr;
  if (connection != nullptr && connection->is_behind() &&
      memory_limiter.bytes > memory_limiter.limit / 8 * 9) {
    connection->report_in_the_way();
    return oldest_run_ = 0;
  }
  return oldest_run_ = oldest->id();
}

// A run that waits for a batch to fill, here or in a pipeline that it calls, needs later runs.
bool GraphScheduler::limits_growth() const { return !has_batches_ && pipeline_steps_.empty(); }

void GraphExecution::throttle(NodeIndex index, Request& step) const {
  if (step.is_side_work || graph_scheduler_.states_[index].batcher) return;
  if (has_place_ && graph_scheduler_.limits_growth()) {
    step.throttle = {call_->model, &graph_scheduler_.states_[index].growth};
    step.rank = id_;
  } else if (!has_place_ && graph_.rules().max_calls_per_step == 0) {
    // It could not wait to begin, so its steps wait for its client.
    step.throttle = call_->request.throttle;
    step.rank = call_->request.rank;
  }
}

}  // namespace pyruntime
