// The two ways in which a graph slows its steps: it pauses their streams, and it throttles steps
// whose outputs grow.
//
// A decoupled step's stream is paused while the graph's caller is paused, or a later step is full.
// That happens at its next response, so the cost grows with responses, not with open calls.

#include "core/connection_quota.h"
#include "graph/graph_scheduler.h"

namespace pyruntime {
namespace {

// Any call, anywhere, may complete a deadlock through a paused sender, so the graph polls for one.
constexpr Duration stream_check_period = std::chrono::milliseconds(5);

}  // namespace

// A step that waits for an earlier execution does not count: that may need the sender's instance.
bool GraphExecution::feeds_full_step(NodeIndex stream, const auto& counts) const {
  return !ignores_full_steps_ &&
         std::any_of(blocked_.upper_bound(stream), blocked_.end(),
                     [&](NodeIndex node) { return !out_of_order_.contains(node) && counts(node); });
}

bool GraphExecution::must_pause(NodeIndex stream) const {
  return (call_ != nullptr && call_->is_paused) ||
         feeds_full_step(stream, [](NodeIndex) { return true; });
}

void GraphExecution::pause_if_due(std::uint64_t tag) {
  if (is_stopped_ || !must_pause(node_of(tag))) return;
  paused_.insert(tag);
  core_.set_paused(steps_.at(tag).call, true);
  if (is_paused_by_full_step()) scheduler_.watch_streams();
}

void GraphExecution::update_flow_control() {
  for (auto tag = paused_.begin(); tag != paused_.end();) {
    if (const NodeIndex node = node_of(*tag); must_pause(node)) {
      tag = paused_.lower_bound(first_tag(node + 1));
    } else {
      core_.set_paused(steps_.at(*tag).call, false);
      tag = paused_.erase(tag);
    }
  }
  if (is_paused_by_full_step()) scheduler_.watch_streams();
}

// A full step is deadlocked if none of its calls can end.
bool GraphExecution::feeds_deadlocked_step(NodeIndex stream, DeadlockSearch& search) const {
  return feeds_full_step(stream, [&](NodeIndex step) {
    const auto advances = [&](auto& other) { return other.second.advances_at(step, search); };
    const auto& state = scheduler_.states_[step];
    return state.open_calls >= graph_.rules().max_calls_per_step && search.is_stuck(&state, [&] {
      return std::ranges::none_of(scheduler_.executions_, advances);
    });
  });
}

bool GraphExecution::is_reader_stuck(std::uint64_t tag, DeadlockSearch& search) const {
  return (call_ != nullptr && core_.is_paused_forever(*call_, search)) ||
         feeds_deadlocked_step(node_of(tag), search);
}

bool GraphExecution::advances_at(NodeIndex node, DeadlockSearch& search) const {
  return std::any_of(
      steps_.lower_bound(first_tag(node)), steps_.lower_bound(first_tag(node + 1)),
      [&](auto& open) { return !open.second.held && !core_.is_stuck(open.second.call, search); });
}

void GraphExecution::release_streams(DeadlockSearch& search) {
  if (feeds_deadlocked_step(node_of(*paused_.begin()), search)) ignores_full_steps_ = true;
  update_flow_control();
}

void GraphScheduler::watch_streams() {
  if (stream_check_.is_set()) return;
  stream_check_.set(core().timers(), core().now() + stream_check_period, [this] {
    DeadlockSearch search(/*counts_senders=*/true);
    for (auto& [id, execution] : executions_) {
      if (execution.is_paused_by_full_step()) execution.release_streams(search);
    }
  });
}

// Slows a graph whose intermediate tensors are about to exceed the memory limit.
//
// The AdmissionQueue judges by earlier executions, and later ones may grow far more. So near the
// limit, a step that has ever returned more bytes than it took runs only for the oldest execution
// that has a call open. That one waits for no other, so the graph always advances.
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
  if (needs_admission_ && scheduler_.batchers_.empty() && scheduler_.pipeline_steps_.empty()) {
    step.throttle = {call_->model, &scheduler_.states_[index].growth};
    step.rank = id_;
  } else if (!needs_admission_ && graph_.rules().max_calls_per_step == 0) {
    // The execution did not go through admission, so its steps carry its client's throttle.
    step.throttle = call_->request.throttle;
    step.rank = call_->request.rank;
  }
}

}  // namespace pyruntime
