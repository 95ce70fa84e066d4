#include "graph/sequence_ordering.h"

#include <algorithm>

#include "graph/paths.h"

namespace pyruntime {

StatefulSteps StatefulSteps::of(const Graph& graph, const Callee& callee) {
  StatefulSteps found;
  std::vector<NodeIndex> streams;
  for (NodeIndex index = 0; index < graph.nodes().size(); ++index) {
    const auto model = graph.nodes()[index].is<CallNode>() ? callee(index) : nullptr;
    if (model == nullptr) continue;
    if (model->is_stateful()) found.nodes.push_back(index);
    if (model->signature().is_decoupled) streams.push_back(index);
  }
  if (found.nodes.empty()) return found;

  const std::vector<bool> follows_stream = downstream(graph, streams);
  std::vector<bool> depends = downstream(graph, found.nodes);
  for (const NodeIndex index : found.nodes) {
    if (follows_stream[index] || graph.rules().max_visits > 1) found.repeating.push_back(index);
    depends[index] = true;
  }
  for (const Edge& edge : graph.edges()) {
    if (!depends[edge.source] || !graph.nodes()[edge.target].is<OutputNode>()) continue;
    for (const Rename& tensor : edge.tensors) found.outputs.push_back(tensor.to);
  }
  return found;
}

void SequenceOrdering::join(const Context& context, CallId run,
                            const std::vector<NodeIndex>& steps) {
  if (lines_.size() >= sweep_at_) {
    std::erase_if(lines_, [&](auto& entry) { return !is_live(entry.first, entry.second); });
    sweep_at_ = 2 * lines_.size() + 64;
  }
  Line& line = lines_[context.sequence_id];
  ++line.runs;
  line.last_run = run;
  line.is_open = !context.sequence_end;
  for (const NodeIndex step : steps) line.owed.emplace(step, run);
}

bool SequenceOrdering::has_come(const SequenceId& id, Turn turn) const {
  const std::set<Turn>& owed = lines_.at(id).owed;
  const auto first = owed.lower_bound({turn.first, 0});
  return first == owed.end() || *first >= turn;
}

std::vector<CallId> SequenceOrdering::ahead_of(const SequenceId& id, Turn turn) const {
  const std::set<Turn>& owed = lines_.at(id).owed;
  std::vector<CallId> runs;
  for (auto one = owed.lower_bound({turn.first, 0}); one != owed.end() && *one < turn; ++one) {
    runs.push_back(one->second);
  }
  return runs;
}

void SequenceOrdering::pass(const SequenceId& id, Turn turn) {
  Line& line = lines_.at(id);
  std::set<Turn>& owed = line.owed;
  if (owed.erase(turn) == 0) return;
  end_if_broken(id, line, turn.first);
  const auto first = owed.lower_bound({turn.first, 0});
  if (first != owed.end() && first->first == turn.first) due_.push_back(*first);
}

void SequenceOrdering::end_if_broken(const SequenceId& id, Line& line, NodeIndex step) {
  const auto owed = line.owed.lower_bound({step, 0});
  auto next = line.breaks.lower_bound({step, 0});
  for (; next != line.breaks.end() && next->first == step; next = line.breaks.erase(next)) {
    if (owed != line.owed.end() && *owed <= *next) return;
    end_at_(id, step);
  }
}

void SequenceOrdering::leave(const SequenceId& id, CallId run,
                             const std::vector<NodeIndex>& steps) {
  for (const NodeIndex step : steps) pass(id, {step, run});
  const auto line = lines_.find(id);
  if (--line->second.runs == 0 && !line->second.is_open) lines_.erase(line);
}

SequenceOrdering::Turn SequenceOrdering::take_due() {
  const Turn turn = due_.front();
  due_.pop_front();
  return turn;
}

bool SequenceOrdering::holds(const SequenceId& id) const {
  const auto line = lines_.find(id);
  return line != lines_.end() && is_live(id, line->second);
}

std::size_t SequenceOrdering::open_sequences() const {
  return static_cast<std::size_t>(std::ranges::count_if(
      lines_, [&](auto& entry) { return is_live(entry.first, entry.second); }));
}

bool SequenceOrdering::has_open_sequence() {
  auto first = lines_.begin();
  while (first != lines_.end() && !is_live(first->first, first->second)) {
    first = lines_.erase(first);
  }
  return first != lines_.end();
}

void SequenceOrdering::abandon(const SequenceId& id, const std::vector<NodeIndex>& steps) {
  const auto found = lines_.find(id);
  if (found == lines_.end()) return;
  Line& line = found->second;
  for (const NodeIndex step : steps) {
    line.breaks.emplace(step, line.last_run);
    end_if_broken(id, line, step);
  }
  if (line.runs == 0) lines_.erase(found);
}

}  // namespace pyruntime
