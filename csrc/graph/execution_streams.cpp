// Pausing a run's streams, for a caller that has no room or a step that is full.
//
// A stream is paused at its next response, so the cost follows the responses, not the open calls.
#include <algorithm>

#include "graph/graph_scheduler.h"

namespace pyruntime {
namespace {

// Any call, anywhere, may close a cycle through a paused sender. So a router looks now and then.
constexpr Duration stream_check_period = std::chrono::milliseconds(5);

}  // namespace

// A step that waits for an earlier run is not full: that run may need the sender's instance.
bool GraphExecution::feeds_full_step(NodeIndex stream, const auto& counts) const {
  return !outruns_steps_ &&
         std::any_of(blocked_.upper_bound(stream), blocked_.end(),
                     [&](NodeIndex node) { return !out_of_turn_.contains(node) && counts(node); });
}

bool GraphExecution::must_pause(NodeIndex stream) const {
  return (call_ != nullptr && call_->is_paused) ||
         feeds_full_step(stream, [](NodeIndex) { return true; });
}

void GraphExecution::pause_if_due(std::uint64_t tag) {
  if (is_stopped_ || !must_pause(node_of(tag))) return;
  paused_.insert(tag);
  core_.set_paused(steps_.at(tag).call, true);
  if (is_throttled()) graph_scheduler_.watch_streams();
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
  if (is_throttled()) graph_scheduler_.watch_streams();
}

bool GraphExecution::is_reader_stuck(std::uint64_t tag, DeadlockSearch& search) const {
  return (call_ != nullptr && core_.is_paused_in_vain(*call_, search)) ||
         feeds_full_step(node_of(tag), [&](NodeIndex node) {
           return graph_scheduler_.is_full_in_vain(node, search);
         });
}

bool GraphExecution::advances_at(NodeIndex node, DeadlockSearch& search) const {
  return std::any_of(
      steps_.lower_bound(first_tag(node)), steps_.lower_bound(first_tag(node + 1)),
      [&](auto& open) { return !open.second.held && !core_.is_stuck(open.second.call, search); });
}

void GraphExecution::release_streams(DeadlockSearch& search) {
  const auto is_in_vain = [&](NodeIndex node) {
    return graph_scheduler_.is_full_in_vain(node, search);
  };
  if (feeds_full_step(node_of(*paused_.begin()), is_in_vain)) outruns_steps_ = true;
  update_flow_control();
}

bool GraphScheduler::is_full_in_vain(NodeIndex step, DeadlockSearch& search) const {
  return states_[step].open_calls >= graph_.rules().max_calls_per_step &&
         search.is_stuck(&states_[step], [&] {
           return std::ranges::none_of(
               runs_, [&](auto& run) { return run.second.advances_at(step, search); });
         });
}

void GraphScheduler::watch_streams() {
  if (stream_check_.is_set()) return;
  stream_check_.set(core().timers(), core().now() + stream_check_period, [this] {
    DeadlockSearch search(/*counts_senders=*/true);
    for (auto& [id, run] : runs_) {
      if (run.is_throttled()) run.release_streams(search);
    }
  });
}

}  // namespace pyruntime
