// What a router and its runs do for a sequence that passes through stateful steps.
#include <algorithm>

#include "core/text.h"
#include "route/paths.h"
#include "route/router.h"

namespace pyruntime {

bool Router::is_held_by_step(const SequenceId& id) const {
  return std::ranges::any_of(stateful_.nodes,
                             [&](NodeIndex step) { return states_[step].bound->holds(id); });
}

void Router::end_at(const SequenceId& id, NodeIndex step) const {
  Context context;
  context.sequence_id = id;
  core().abandon(*callee(step, context), id);
}

// The sequence may have begun on an earlier version of the step's model, by another way.
std::shared_ptr<Model> Router::callee(NodeIndex step, const Context& context) const {
  std::shared_ptr<Model> own = callee(step);
  const SequenceId& id = context.sequence_id;
  if (own == nullptr || !is_sequence(id) || own->holds(id)) return own;
  const auto& call = std::get<CallNode>(graph_.nodes()[step].action);
  std::shared_ptr<Model> other = core().registry().find(call.model, call.version, context);
  return other != nullptr && other->holds(id) ? other : own;
}

void Router::give_turns() {
  while (turns_.has_due()) {
    const auto [step, id] = turns_.take_due();
    if (const auto run = runs_.find(id); run != runs_.end()) run->second.take_turn(step);
  }
}

// No scheduler has a call to refuse for a run that waits its turn. Fails one, and looks again.
void Router::break_deadlock() {
  Visited visited;
  if (blocking_.empty() || !may_be_stuck(visited)) return;
  for (auto id = blocking_.rbegin(); id != blocking_.rend(); ++id) {
    Run& run = runs_.at(*id);
    if (!run.awaits_turn()) continue;
    if (const std::optional<NodeIndex> step = run.vain_turn(visited)) {
      core().wake(*this);
      return run.give_up_turn(*step);
    }
  }
}

// A stateful step must see every request, whichever outputs it asks for.
void Run::join_sequence(std::vector<std::string> outputs) {
  is_in_sequence_ = true;
  const StatefulSteps& stateful = router_.stateful_;
  router_.turns_.join(*context_, id_, stateful.nodes);
  std::ranges::copy(stateful.outputs, std::back_inserter(outputs));
  if (!graph_.rules().is_open) joins_.need_only(outputs);
}

bool Run::must_wait_turn(NodeIndex node) {
  if (router_.turns_.has_come(context_->sequence_id, {node, id_})) return false;
  blocked_.insert(node);
  out_of_turn_.insert(node);
  if (call_ != nullptr && call_->request.blocks_worker) {
    router_.blocking_.insert(id_);
    core_.wake(router_);
  }
  return true;
}

void Run::take_turn(NodeIndex node) {
  if (out_of_turn_.erase(node) == 0) return;
  if (out_of_turn_.empty()) router_.blocking_.erase(id_);
  blocked_.erase(node);
  if (overdue_.erase(node) != 0) fire_unmet(node);
  fire(node);
  conclude();
}

std::optional<NodeIndex> Run::vain_turn(Visited& visited) const {
  for (const NodeIndex node : out_of_turn_) {
    if (!router_.delays_answer_[node]) continue;
    for (const CallId earlier : router_.turns_.ahead_of(context_->sequence_id, {node, id_})) {
      if (router_.runs_.at(earlier).is_stuck_before(node, visited)) return node;
    }
  }
  return std::nullopt;
}

// A run passes a step by calling it. If it will not, or may again, it passes only by ending.
bool Run::is_stuck_before(NodeIndex node, Visited& visited) const {
  return std::ranges::any_of(steps_, [&](auto& open) {
    return core_.is_stuck(open.second.call, visited) &&
           (downstream(graph_, {node_of(open.first)})[node] || !nodes_to_come()[node] ||
            std::ranges::count(router_.stateful_.repeating, node) != 0);
  });
}

void Run::give_up_turn(NodeIndex node) {
  breaks_sequence_ |= context_->sequence_start || context_->sequence_end;
  stop();
  finish({.status = {Code::unavailable,
                     text("this call to ", graph_.rules().kind, " '", router_.name(),
                          "' would never end, because at step '", graph_.nodes()[node].label,
                          "' it must follow an earlier request of its sequence, which waits for "
                          "it; give the call a sequence id of its own")}});
  conclude();
}

// Those that it may yet fire.
std::vector<bool> Run::nodes_to_come() const {
  std::vector<bool> nodes = downstream(graph_, busy_nodes());
  for (const NodeIndex node : blocked_) nodes[node] = true;
  return nodes;
}

// Calls that wait for a slot may fill the step, and must not shut out the END that would free one.
// Likewise the step may be full of the very calls that wait for this run.
bool Run::needs_no_room(NodeIndex node) const {
  const bool is_awaited = call_ != nullptr && call_->request.blocks_worker;
  return (is_awaited || std::ranges::count(router_.stateful_.nodes, node) != 0) &&
         !is_calling(node);
}

void Run::pass_turn(NodeIndex node) {
  if (!router_.blocking_.empty()) core_.wake(router_);  // its new call may close a deadlock
  if (std::ranges::count(router_.stateful_.nodes, node) == 0) return;
  called_.insert(router_.states_[node].bound.get());
  if (std::ranges::count(router_.stateful_.repeating, node) != 0) return;
  router_.turns_.pass(context_->sequence_id, {node, id_});
  if (router_.turns_.has_due()) core_.wake(router_);
}

void Run::leave_sequence() {
  if (!std::exchange(is_in_sequence_, false)) return;
  out_of_turn_.clear();
  router_.blocking_.erase(id_);
  for (const NodeIndex step : router_.stateful_.nodes) {
    if (!breaks_sequence_ || called_.contains(router_.states_[step].bound.get())) continue;
    router_.turns_.break_after(context_->sequence_id, {step, id_});
  }
  router_.turns_.leave(context_->sequence_id, id_, router_.stateful_.nodes);
  if (router_.turns_.has_due()) core_.wake(router_);
}

}  // namespace pyruntime
