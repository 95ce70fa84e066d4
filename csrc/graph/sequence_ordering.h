// Makes the executions of one sequence reach each stateful step of a graph in the order in which
// they began, even if an earlier step finishes them out of order. Each GraphScheduler has one.
//
// An execution joins its sequence when it starts, calls a stateful step only when it `is_next`
// there, and then passes the step, which unblocks the execution after it.
#pragma once

#include <deque>

#include "graph/graph.h"

namespace pyruntime {

// The steps of a graph whose models are stateful.
struct StatefulSteps {
  std::vector<NodeIndex> nodes;
  std::vector<NodeIndex> repeating;  // those that one execution may call more than once
  std::vector<std::string> outputs;  // of the graph, that follow from them

  // Fills in the other two from `nodes`. `streams` are the steps whose models are decoupled.
  void derive(const Graph& graph, const std::vector<NodeIndex>& streams) {
    const std::vector<bool> follows_stream = downstream(graph, streams);
    std::vector<bool> depends = downstream(graph, nodes);
    for (const NodeIndex step : nodes) {
      if (follows_stream[step] || graph.rules().max_visits > 1) repeating.push_back(step);
      depends[step] = true;
    }
    for (const Edge& edge : graph.edges()) {
      if (!depends[edge.source] || !graph.nodes()[edge.target].is<OutputNode>()) continue;
      for (const Rename& tensor : edge.tensors) outputs.push_back(tensor.to);
    }
  }
};

class SequenceOrdering {
 public:
  using Visit = std::pair<NodeIndex, CallId>;             // a step, and an execution
  using IsOpen = std::function<bool(const SequenceId&)>;  // whether a step still has it open
  using AbandonAt = std::function<void(const SequenceId&, NodeIndex)>;

  // `steps` are the stateful ones.
  SequenceOrdering(const std::vector<NodeIndex>& steps, IsOpen is_open, AbandonAt abandon_at)
      : steps_(steps), is_open_(std::move(is_open)), abandon_at_(std::move(abandon_at)) {}

  void join(const Context& context, CallId execution) {
    if (sequences_.size() >= sweep_at_) {
      std::erase_if(sequences_, [&](auto& entry) { return !is_live(entry.first, entry.second); });
      sweep_at_ = 2 * sequences_.size() + 64;
    }
    SequenceState& state = sequences_[context.sequence_id];
    ++state.executions;
    state.last_execution = execution;
    state.is_open = !context.sequence_end;
    for (const NodeIndex step : steps_) state.pending.emplace(step, execution);
  }

  bool is_next(const SequenceId& id, Visit visit) const {
    const std::set<Visit>& pending = sequences_.at(id).pending;
    const auto first = pending.lower_bound({visit.first, 0});
    return first == pending.end() || *first >= visit;
  }

  // The visits of earlier executions that have not passed the step.
  auto ahead_of(const SequenceId& id, Visit visit) const {
    const std::set<Visit>& pending = sequences_.at(id).pending;
    return std::ranges::subrange(pending.lower_bound({visit.first, 0}), pending.lower_bound(visit));
  }

  // The execution will not call the step again.
  void pass(const SequenceId& id, Visit visit) {
    SequenceState& state = sequences_.at(id);
    std::set<Visit>& pending = state.pending;
    if (pending.erase(visit) == 0) return;
    abandon_if_due(id, state, visit.first);
    const auto first = pending.lower_bound({visit.first, 0});
    if (first != pending.end() && first->first == visit.first) unblocked_.push_back(*first);
  }

  // Abandons the sequence at the step, once this execution and the earlier ones have passed it.
  void abandon_after(const SequenceId& id, Visit visit) {
    sequences_.at(id).abandon_points.insert(visit);
  }

  void leave(const SequenceId& id, CallId execution) {
    for (const NodeIndex step : steps_) pass(id, {step, execution});
    const auto state = sequences_.find(id);
    if (--state->second.executions == 0 && !state->second.is_open) sequences_.erase(state);
  }

  bool has_unblocked() const { return !unblocked_.empty(); }

  // A visit that has become the next at its step. Its execution may be waiting for that.
  Visit take_unblocked() {
    const Visit visit = unblocked_.front();
    unblocked_.pop_front();
    return visit;
  }

  // Whether the sequence has executions here, or may have more.
  bool holds(const SequenceId& id) const {
    const auto state = sequences_.find(id);
    return state != sequences_.end() && is_live(id, state->second);
  }

  std::size_t open_sequences() const {
    return static_cast<std::size_t>(std::ranges::count_if(
        sequences_, [&](auto& entry) { return is_live(entry.first, entry.second); }));
  }

  // Takes constant time on average, because it forgets the ended sequences that it passes over.
  bool has_open_sequence() {
    auto first = sequences_.begin();
    while (first != sequences_.end() && !is_live(first->first, first->second)) {
      first = sequences_.erase(first);
    }
    return first != sequences_.end();
  }

  // Abandons a sequence at each step, after the executions that it has here.
  void abandon(const SequenceId& id) {
    const auto found = sequences_.find(id);
    if (found == sequences_.end()) return;
    SequenceState& state = found->second;
    for (const NodeIndex step : steps_) {
      state.abandon_points.emplace(step, state.last_execution);
      abandon_if_due(id, state, step);
    }
    if (state.executions == 0) sequences_.erase(found);
  }

 private:
  struct SequenceState {
    std::set<Visit> pending;
    std::set<Visit> abandon_points;
    std::size_t executions = 0;
    CallId last_execution = 0;
    bool is_open = false;  // its last execution had no END
  };

  bool is_live(const SequenceId& id, const SequenceState& state) const {
    return state.executions != 0 || (state.is_open && is_open_(id));
  }

  void abandon_if_due(const SequenceId& id, SequenceState& state, NodeIndex step) {
    const auto pending = state.pending.lower_bound({step, 0});
    auto next = state.abandon_points.lower_bound({step, 0});
    for (; next != state.abandon_points.end() && next->first == step;
         next = state.abandon_points.erase(next)) {
      if (pending != state.pending.end() && *pending <= *next) return;
      abandon_at_(id, step);
    }
  }

  const std::vector<NodeIndex>& steps_;
  IsOpen is_open_;
  AbandonAt abandon_at_;
  std::unordered_map<SequenceId, SequenceState> sequences_;
  std::size_t sweep_at_ = 0;  // a step does not tell us when a sequence times out
  std::deque<Visit> unblocked_;
};

}  // namespace pyruntime
