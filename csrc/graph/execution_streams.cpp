// Flow control for the decoupled steps of an execution. A step's stream is paused while the graph's
// caller is paused, or a later step is full.
//
// A stream is paused at its next response, so the cost grows with the responses, not the open
// calls.
#include <algorithm>

#include "graph/graph_scheduler.h"

namespace pyruntime {
namespace {

// Any call, anywhere, may complete a deadlock through a paused sender, so the graph checks this
// often.
constexpr Duration stream_check_period = std::chrono::milliseconds(5);

}  // namespace

// A step that waits for an earlier execution does not count, since that may need the sender's
// instance.
bool GraphExecution::feeds_full_step(NodeIndex stream, const auto& counts) const {
  return !outruns_steps_ &&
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

bool GraphExecution::is_reader_stuck(std::uint64_t tag, DeadlockSearch& search) const {
  return (call_ != nullptr && core_.is_paused_forever(*call_, search)) ||
         feeds_full_step(node_of(tag), [&](NodeIndex node) {
           return scheduler_.is_step_deadlocked(node, search);
         });
}

bool GraphExecution::advances_at(NodeIndex node, DeadlockSearch& search) const {
  return std::any_of(
      steps_.lower_bound(first_tag(node)), steps_.lower_bound(first_tag(node + 1)),
      [&](auto& open) { return !open.second.held && !core_.is_stuck(open.second.call, search); });
}

void GraphExecution::release_streams(DeadlockSearch& search) {
  const auto is_deadlocked = [&](NodeIndex node) {
    return scheduler_.is_step_deadlocked(node, search);
  };
  if (feeds_full_step(node_of(*paused_.begin()), is_deadlocked)) outruns_steps_ = true;
  update_flow_control();
}

bool GraphScheduler::is_step_deadlocked(NodeIndex step, DeadlockSearch& search) const {
  return states_[step].open_calls >= graph_.rules().max_calls_per_step &&
         search.is_stuck(&states_[step], [&] {
           return std::ranges::none_of(executions_, [&](auto& execution) {
             return execution.second.advances_at(step, search);
           });
         });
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

}  // namespace pyruntime
