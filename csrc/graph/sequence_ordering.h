// The sequences that go through one graph. Each one's runs reach a stateful step in the order in
// which they began, whichever of them an earlier step finishes first.
#pragma once

#include <deque>
#include <functional>
#include <set>
#include <unordered_map>

#include "graph/graph.h"

namespace pyruntime {

// Where a graph has state.
struct StatefulSteps {
  using Callee = std::function<std::shared_ptr<Model>(NodeIndex)>;

  static StatefulSteps of(const Graph& graph, const Callee& callee);

  std::vector<NodeIndex> nodes;
  std::vector<NodeIndex> repeating;  // those of them that one run may call again and again
  std::vector<std::string> outputs;  // of the graph, that follow from them
};

class SequenceOrdering {
 public:
  using Turn = std::pair<NodeIndex, CallId>;  // a step, and a run

  using IsHeld = std::function<bool(const SequenceId&)>;  // whether a step still has it open
  using EndAt = std::function<void(const SequenceId&, NodeIndex)>;

  SequenceOrdering(IsHeld is_held, EndAt end_at)
      : is_held_(std::move(is_held)), end_at_(std::move(end_at)) {}

  void join(const Context& context, CallId run, const std::vector<NodeIndex>& steps);
  bool has_come(const SequenceId& id, Turn turn) const;
  // The earlier runs that have not passed the step.
  std::vector<CallId> ahead_of(const SequenceId& id, Turn turn) const;
  // The run will call the step no more.
  void pass(const SequenceId& id, Turn turn);
  // Ends the sequence at the step, once this run and the earlier ones have passed it.
  void break_after(const SequenceId& id, Turn turn) { lines_.at(id).breaks.insert(turn); }
  void leave(const SequenceId& id, CallId run, const std::vector<NodeIndex>& steps);

  bool has_due() const { return !due_.empty(); }
  // A turn that has come, for which its run may be waiting.
  Turn take_due();

  // Whether the sequence has runs here, or may have more.
  bool holds(const SequenceId& id) const;
  std::size_t open_sequences() const;
  // Takes constant time on average, because it forgets the ended sequences that it passes over.
  bool has_open_sequence();
  // Ends a sequence at each step, after the runs that it has here.
  void abandon(const SequenceId& id, const std::vector<NodeIndex>& steps);

 private:
  struct Line {
    std::set<Turn> owed;
    std::set<Turn> breaks;
    std::size_t runs = 0;
    CallId last_run = 0;
    bool is_open = false;  // its last run had no END
  };

  bool is_live(const SequenceId& id, const Line& line) const {
    return line.runs != 0 || (line.is_open && is_held_(id));
  }

  void end_if_broken(const SequenceId& id, Line& line, NodeIndex step);

  IsHeld is_held_;
  EndAt end_at_;
  std::unordered_map<SequenceId, Line> lines_;
  std::size_t sweep_at_ = 0;  // a step does not tell us when a sequence times out
  std::deque<Turn> due_;
};

}  // namespace pyruntime
