// Makes the executions of one sequence reach each stateful step of a graph in the order in which
// they began, even if an earlier step finishes them out of order. Each GraphScheduler has one.
//
// An execution joins its sequence when it starts, calls a stateful step only when it `is_next`
// there, and then passes the step, which unblocks the execution after it.
#pragma once

#include <deque>
#include <functional>
#include <set>
#include <unordered_map>

#include "graph/graph.h"

namespace pyruntime {

// The steps of a graph whose models are stateful.
struct StatefulSteps {
  using ModelOf = std::function<std::shared_ptr<Model>(NodeIndex)>;

  static StatefulSteps of(const Graph& graph, const ModelOf& model_of);

  std::vector<NodeIndex> nodes;
  std::vector<NodeIndex> repeating;  // those that one execution may call more than once
  std::vector<std::string> outputs;  // of the graph, that follow from them
};

class SequenceOrdering {
 public:
  using Visit = std::pair<NodeIndex, CallId>;  // a step, and an execution

  using IsOpen = std::function<bool(const SequenceId&)>;  // whether a step still has it open
  using AbandonAt = std::function<void(const SequenceId&, NodeIndex)>;

  SequenceOrdering(IsOpen is_open, AbandonAt abandon_at)
      : is_open_(std::move(is_open)), abandon_at_(std::move(abandon_at)) {}

  void join(const Context& context, CallId execution, const std::vector<NodeIndex>& steps);
  bool is_next(const SequenceId& id, Visit visit) const;
  // The earlier executions that have not passed the step.
  std::vector<CallId> ahead_of(const SequenceId& id, Visit visit) const;
  // The execution will not call the step again.
  void pass(const SequenceId& id, Visit visit);
  // Abandons the sequence at the step, once this execution and the earlier ones have passed it.
  void abandon_after(const SequenceId& id, Visit visit) {
    sequences_.at(id).abandon_points.insert(visit);
  }
  void leave(const SequenceId& id, CallId execution, const std::vector<NodeIndex>& steps);

  bool has_unblocked() const { return !unblocked_.empty(); }
  // A visit that has become the next at its step. Its execution may be waiting for that.
  Visit take_unblocked();

  // Whether the sequence has executions here, or may have more.
  bool holds(const SequenceId& id) const;
  std::size_t open_sequences() const;
  // Takes constant time on average, because it forgets the ended sequences that it passes over.
  bool has_open_sequence();
  // Abandons a sequence at each step, after the executions that it has here.
  void abandon(const SequenceId& id, const std::vector<NodeIndex>& steps);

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

  void abandon_if_due(const SequenceId& id, SequenceState& state, NodeIndex step);

  IsOpen is_open_;
  AbandonAt abandon_at_;
  std::unordered_map<SequenceId, SequenceState> sequences_;
  std::size_t sweep_at_ = 0;  // a step does not tell us when a sequence times out
  std::deque<Visit> unblocked_;
};

}  // namespace pyruntime
