#include "graph/sequence_ordering.h"

#include <algorithm>

#include "graph/topology.h"

namespace pyruntime {

StatefulSteps StatefulSteps::of(const Graph& graph, const ModelOf& model_of) {
  StatefulSteps found;
  std::vector<NodeIndex> streams;
  for (NodeIndex index = 0; index < graph.nodes().size(); ++index) {
    const auto model = graph.nodes()[index].is<CallNode>() ? model_of(index) : nullptr;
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

void SequenceOrdering::join(const Context& context, CallId execution,
                            const std::vector<NodeIndex>& steps) {
  if (sequences_.size() >= sweep_at_) {
    std::erase_if(sequences_, [&](auto& entry) { return !is_live(entry.first, entry.second); });
    sweep_at_ = 2 * sequences_.size() + 64;
  }
  SequenceState& state = sequences_[context.sequence_id];
  ++state.executions;
  state.last_execution = execution;
  state.is_open = !context.sequence_end;
  for (const NodeIndex step : steps) state.pending.emplace(step, execution);
}

bool SequenceOrdering::is_next(const SequenceId& id, Visit visit) const {
  const std::set<Visit>& pending = sequences_.at(id).pending;
  const auto first = pending.lower_bound({visit.first, 0});
  return first == pending.end() || *first >= visit;
}

std::vector<CallId> SequenceOrdering::ahead_of(const SequenceId& id, Visit visit) const {
  const std::set<Visit>& pending = sequences_.at(id).pending;
  std::vector<CallId> executions;
  for (auto one = pending.lower_bound({visit.first, 0}); one != pending.end() && *one < visit;
       ++one) {
    executions.push_back(one->second);
  }
  return executions;
}

void SequenceOrdering::pass(const SequenceId& id, Visit visit) {
  SequenceState& state = sequences_.at(id);
  std::set<Visit>& pending = state.pending;
  if (pending.erase(visit) == 0) return;
  abandon_if_due(id, state, visit.first);
  const auto first = pending.lower_bound({visit.first, 0});
  if (first != pending.end() && first->first == visit.first) unblocked_.push_back(*first);
}

void SequenceOrdering::abandon_if_due(const SequenceId& id, SequenceState& state, NodeIndex step) {
  const auto pending = state.pending.lower_bound({step, 0});
  auto next = state.abandon_points.lower_bound({step, 0});
  for (; next != state.abandon_points.end() && next->first == step;
       next = state.abandon_points.erase(next)) {
    if (pending != state.pending.end() && *pending <= *next) return;
    abandon_at_(id, step);
  }
}

void SequenceOrdering::leave(const SequenceId& id, CallId execution,
                             const std::vector<NodeIndex>& steps) {
  for (const NodeIndex step : steps) pass(id, {step, execution});
  const auto state = sequences_.find(id);
  if (--state->second.executions == 0 && !state->second.is_open) sequences_.erase(state);
}

SequenceOrdering::Visit SequenceOrdering::take_unblocked() {
  const Visit visit = unblocked_.front();
  unblocked_.pop_front();
  return visit;
}

bool SequenceOrdering::holds(const SequenceId& id) const {
  const auto state = sequences_.find(id);
  return state != sequences_.end() && is_live(id, state->second);
}

std::size_t SequenceOrdering::open_sequences() const {
  return static_cast<std::size_t>(std::ranges::count_if(
      sequences_, [&](auto& entry) { return is_live(entry.first, entry.second); }));
}

bool SequenceOrdering::has_open_sequence() {
  auto first = sequences_.begin();
  while (first != sequences_.end() && !is_live(first->first, first->second)) {
    first = sequences_.erase(first);
  }
  return first != sequences_.end();
}

void SequenceOrdering::abandon(const SequenceId& id, const std::vector<NodeIndex>& steps) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  SequenceState& state = found->second;
  for (const NodeIndex step : steps) {
    state.abandon_points.emplace(step, state.last_execution);
    abandon_if_due(id, state, step);
  }
  if (state.executions == 0) sequences_.erase(found);
}

}  // namespace pyruntime
