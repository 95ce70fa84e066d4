// What a router and its runs do for a sequence that passes through stateful steps.
#include <algorithm>

#include "base/text.h"
#include "graph/graph_scheduler.h"
#include "graph/paths.h"

namespace pyruntime {

bool GraphScheduler::is_held_by_step(const SequenceId& id) const {
  return std::ranges::any_of(stateful_.nodes,
                             [&](NodeIndex step) { return states_[step].bound->holds(id); });
}

void GraphScheduler::end_at(const SequenceId& id, NodeIndex step) const {
  Context context;
  context.sequence_id = id;
  core().abandon(*callee(step, context), id);
}

// The sequence may have begun on an earlier version of the step's model, by another way.
std::shared_ptr<Model> GraphScheduler::callee(NodeIndex step, const Context& context) const {
  std::shared_ptr<Model> own = callee(step);
  const SequenceId& id = context.sequence_id;
  if (own == nullptr || !is_sequence(id) || own->holds(id)) return own;
  const auto& call = std::get<CallNode>(graph_.nodes()[step].action);
  std::shared_ptr<Model> other = core().registry().find(call.model, call.version, context);
  return other != nullptr && other->holds(id) ? other : own;
}

void GraphScheduler::give_turns() {
  while (turns_.has_due()) {
    const auto [step, id] = turns_.take_due();
    if (const auto run = runs_.find(id); run != runs_.end()) run->second.take_turn(step);
  }
}

// No scheduler has a call to refuse for a run that waits its turn. Fails one, and looks again.
void GraphScheduler::break_deadlock() {
  DeadlockSearch search;
  if (blocking_.empty() || !may_be_stuck(search)) return;
  for (auto id = blocking_.rbegin(); id != blocking_.rend(); ++id) {
    GraphExecution& run = runs_.at(*id);
    if (!run.awaits_turn()) continue;
    if (const std::optional<NodeIndex> step = run.vain_turn(search)) {
      core().wake(*this);
      return run.give_up_turn(*step);
    }
  }
}

// A stateful step must see every request, whichever outputs it asks for.
void GraphExecution::join_sequence(std::vector<std::string> outputs) {
  is_in_sequence_ = true;
  const StatefulSteps& stateful = graph_scheduler_.stateful_;
  graph_scheduler_.turns_.join(*context_, id_, stateful.nodes);
  std::ranges::copy(stateful.outputs, std::back_inserter(outputs));
  if (!graph_.rules().is_schemaless) joins_.need_only(outputs);
}

bool GraphExecution::must_wait_turn(NodeIndex node) {
  if (graph_scheduler_.turns_.has_come(context_->sequence_id, {node, id_})) return false;
  blocked_.insert(node);
  out_of_turn_.insert(node);
  if (call_ != nullptr && call_->request.blocks_worker) {
    graph_scheduler_.blocking_.insert(id_);
    core_.wake(graph_scheduler_);
  }
  return true;
}

void GraphExecution::take_turn(NodeIndex node) {
  if (out_of_turn_.erase(node) == 0) return;
  if (out_of_turn_.empty()) graph_scheduler_.blocking_.erase(id_);
  blocked_.erase(node);
  if (overdue_.erase(node) != 0) fire_unmet(node);
  fire(node);
  conclude();
}

std::optional<NodeIndex> GraphExecution::vain_turn(DeadlockSearch& search) const {
  for (const NodeIndex node : out_of_turn_) {
    if (!graph_scheduler_.delays_answer_[node]) continue;
    for (const CallId earlier :
         graph_scheduler_.turns_.ahead_of(context_->sequence_id, {node, id_})) {
      if (graph_scheduler_.runs_.at(earlier).is_stuck_before(node, search)) return node;
    }
  }
  return std::nullopt;
}

// A run passes a step by calling it. If it will not, or may again, it passes only by ending.
bool GraphExecution::is_stuck_before(NodeIndex node, DeadlockSearch& search) const {
  return std::ranges::any_of(steps_, [&](auto& open) {
    return core_.is_stuck(open.second.call, search) &&
           (downstream(graph_, {node_of(open.first)})[node] || !nodes_to_come()[node] ||
            std::ranges::count(graph_scheduler_.stateful_.repeating, node) != 0);
  });
}

void GraphExecution::give_up_turn(NodeIndex node) {
  breaks_sequence_ |= context_->sequence_start || context_->sequence_end;
  stop();
  finish({.status = {Code::unavailable,
                     text("this call to ", graph_.rules().kind, " '", graph_scheduler_.name(),
                          "' would never end, because at step '", graph_.nodes()[node].label,
                          "' it must follow an earlier request of its sequence, which waits for "
                          "it; give the call a sequence id of its own")}});
  conclude();
}

// Those that it may yet fire.
std::vector<bool> GraphExecution::nodes_to_come() const {
  std::vector<bool> nodes = downstream(graph_, busy_nodes());
  for (const NodeIndex node : blocked_) nodes[node] = true;
  return nodes;
}

// Calls that wait for a slot may fill the step, and must not shut out the END that would free one.
// Likewise the step may be full of the very calls that wait for this run.
bool GraphExecution::needs_no_room(NodeIndex node) const {
  const bool is_awaited = call_ != nullptr && call_->request.blocks_worker;
  return (is_awaited || std::ranges::count(graph_scheduler_.stateful_.nodes, node) != 0) &&
         !is_calling(node);
}

void GraphExecution::pass_turn(NodeIndex node) {
  if (!graph_scheduler_.blocking_.empty())
    core_.wake(graph_scheduler_);  // its new call may close a deadlock
  if (std::ranges::count(graph_scheduler_.stateful_.nodes, node) == 0) return;
  called_.insert(graph_scheduler_.states_[node].bound.get());
  if (std::ranges::count(graph_scheduler_.stateful_.repeating, node) != 0) return;
  graph_scheduler_.turns_.pass(context_->sequence_id, {node, id_});
  if (graph_scheduler_.turns_.has_due()) core_.wake(graph_scheduler_);
}

void GraphExecution::leave_sequence() {
  if (!std::exchange(is_in_sequence_, false)) return;
  out_of_turn_.clear();
  graph_scheduler_.blocking_.erase(id_);
  for (const NodeIndex step : graph_scheduler_.stateful_.nodes) {
    if (!breaks_sequence_ || called_.contains(graph_scheduler_.states_[step].bound.get())) continue;
    graph_scheduler_.turns_.break_after(context_->sequence_id, {step, id_});
  }
  graph_scheduler_.turns_.leave(context_->sequence_id, id_, graph_scheduler_.stateful_.nodes);
  if (graph_scheduler_.turns_.has_due()) core_.wake(graph_scheduler_);
}

}  // namespace pyruntime
