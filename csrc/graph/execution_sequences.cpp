// Keeps the executions of one sequence in order at a graph's stateful steps (see
// graph/sequence_ordering.h), and breaks the deadlocks that this waiting can cause.

#include "base/text.h"
#include "graph/graph.h"
#include "graph/graph_scheduler.h"

namespace pyruntime {

bool GraphScheduler::is_open_at_step(const SequenceId& id) const {
  return std::ranges::any_of(stateful_.nodes,
                             [&](NodeIndex step) { return states_[step].bound->holds(id); });
}

void GraphScheduler::abandon_at_step(const SequenceId& id, NodeIndex step) const {
  Context context;
  context.sequence_id = id;
  core().abandon(*model_of(step, context), id);
}

// The sequence may have begun on an earlier version of the step's model, by another way.
std::shared_ptr<Model> GraphScheduler::model_of(NodeIndex step, const Context& context) const {
  std::shared_ptr<Model> own = model_of(step);
  const SequenceId& id = context.sequence_id;
  if (own == nullptr || !is_sequence(id) || own->holds(id)) return own;
  const auto& call = std::get<CallNode>(graph_.nodes()[step].action);
  std::shared_ptr<Model> other = core().registry().find(call.model, call.version, context);
  return other != nullptr && other->holds(id) ? other : own;
}

void GraphScheduler::resume_unblocked() {
  while (ordering_.has_unblocked()) {
    const auto [step, id] = ordering_.take_unblocked();
    if (const auto execution = executions_.find(id); execution != executions_.end())
      execution->second.resume_in_order(step);
  }
}

// An execution that waits for an earlier one has no call that a model's scheduler could fail. So
// the graph fails one such execution itself, and looks again at the next dispatch.
void GraphScheduler::break_deadlock() {
  DeadlockSearch search;
  if (awaited_by_workers_.empty() || !may_be_stuck(search)) return;
  for (auto id = awaited_by_workers_.rbegin(); id != awaited_by_workers_.rend(); ++id) {
    GraphExecution& execution = executions_.at(*id);
    if (!execution.waits_for_earlier_execution()) continue;
    if (const std::optional<NodeIndex> step = execution.deadlocked_step(search)) {
      core().wake(*this);
      return execution.fail_deadlocked(*step);
    }
  }
}

// A stateful step must see every request, whichever outputs it asks for.
void GraphExecution::join_sequence(std::vector<std::string> outputs) {
  is_in_sequence_ = true;
  scheduler_.ordering_.join(*context_, id_);
  std::ranges::copy(scheduler_.stateful_.outputs, std::back_inserter(outputs));
  if (!graph_.rules().is_schemaless) joins_.need_only(outputs);
}

bool GraphExecution::block_if_out_of_order(NodeIndex node) {
  if (scheduler_.ordering_.is_next(context_->sequence_id, {node, id_})) return false;
  blocked_.insert(node);
  out_of_order_.insert(node);
  if (call_ != nullptr && call_->request.blocks_worker) {
    scheduler_.awaited_by_workers_.insert(id_);
    core_.wake(scheduler_);
  }
  return true;
}

void GraphExecution::resume_in_order(NodeIndex node) {
  if (out_of_order_.erase(node) == 0) return;
  if (out_of_order_.empty()) scheduler_.awaited_by_workers_.erase(id_);
  blocked_.erase(node);
  if (overdue_.erase(node) != 0) fire_unmet(node);
  try_fire(node);
  after_event();
}

std::optional<NodeIndex> GraphExecution::deadlocked_step(DeadlockSearch& search) const {
  for (const NodeIndex node : out_of_order_) {
    if (!scheduler_.delays_answer_[node]) continue;
    for (const auto& visit : scheduler_.ordering_.ahead_of(context_->sequence_id, {node, id_})) {
      if (scheduler_.executions_.at(visit.second).is_stuck_before(node, search)) return node;
    }
  }
  return std::nullopt;
}

// An execution passes a step by calling it. If it will not call it, or may call it again, it passes
// only by ending.
bool GraphExecution::is_stuck_before(NodeIndex node, DeadlockSearch& search) const {
  const auto may_fire = [&] {
    return blocked_.contains(node) || downstream(graph_, busy_nodes())[node];
  };
  return std::ranges::any_of(steps_, [&](auto& open) {
    return core_.is_stuck(open.second.call, search) &&
           (downstream(graph_, {node_of(open.first)})[node] || !may_fire() ||
            std::ranges::count(scheduler_.stateful_.repeating, node) != 0);
  });
}

void GraphExecution::fail_deadlocked(NodeIndex node) {
  breaks_sequence_ |= context_->sequence_start || context_->sequence_end;
  stop();
  finish({.status = {Code::unavailable,
                     text("this call to ", graph_.rules().kind, " '", scheduler_.name(),
                          "' would never end, because at step '", graph_.nodes()[node].label,
                          "' it must follow an earlier request of its sequence, which waits for "
                          "it; give the call a sequence id of its own")}});
  after_event();
}

// Calls that wait for a slot may fill the step, and must not shut out the END that would free one.
// Likewise the step may be full of the very calls that wait for this execution.
bool GraphExecution::ignores_step_limit(NodeIndex node) const {
  const bool is_awaited = call_ != nullptr && call_->request.blocks_worker;
  return (is_awaited || std::ranges::count(scheduler_.stateful_.nodes, node) != 0) &&
         !is_calling(node);
}

void GraphExecution::on_step_passed(NodeIndex node) {
  // Its new call may close a deadlock.
  if (!scheduler_.awaited_by_workers_.empty()) core_.wake(scheduler_);
  if (std::ranges::count(scheduler_.stateful_.nodes, node) == 0) return;
  called_.insert(scheduler_.states_[node].bound.get());
  if (std::ranges::count(scheduler_.stateful_.repeating, node) != 0) return;
  scheduler_.ordering_.pass(context_->sequence_id, {node, id_});
  if (scheduler_.ordering_.has_unblocked()) core_.wake(scheduler_);
}

void GraphExecution::leave_sequence() {
  if (!std::exchange(is_in_sequence_, false)) return;
  out_of_order_.clear();
  scheduler_.awaited_by_workers_.erase(id_);
  for (const NodeIndex step : scheduler_.stateful_.nodes) {
    if (!breaks_sequence_ || called_.contains(scheduler_.states_[step].bound.get())) continue;
    scheduler_.ordering_.abandon_after(context_->sequence_id, {step, id_});
  }
  scheduler_.ordering_.leave(context_->sequence_id, id_);
  if (scheduler_.ordering_.has_unblocked()) core_.wake(scheduler_);
}

}  // namespace pyruntime
