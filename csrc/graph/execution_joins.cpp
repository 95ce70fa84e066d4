// Handles an execution's joins that are only partly met: their time windows, and what happens when
// no more packets can reach them.
#include <algorithm>

#include "base/text.h"
#include "graph/graph_scheduler.h"

namespace pyruntime {
namespace {

Instant window_end(std::uint64_t window_us, Instant start) {
  return window_us == 0 ? never : after(start, microseconds(window_us));
}

}  // namespace

void GraphExecution::await_entries(std::uint64_t window_us) {
  is_fed_ = true;
  for (NodeIndex index = 0; index < graph_.nodes().size(); ++index) {
    const Node& node = graph_.nodes()[index];
    if (!node.is<EntryNode>()) continue;
    windows_[index].set(core_.timers(),
                        window_end(node.window_us != 0 ? node.window_us : window_us, core_.now()),
                        [this, index] { on_window_end(index); });
  }
}

// Sets or clears the node's timer. Called whenever the packets that wait for the node change.
void GraphExecution::update_window(NodeIndex index) {
  const Node& node = graph_.nodes()[index];
  if (is_stopped_ || (node.window_us == 0 && node.join != Join::outer)) return;
  const Instant oldest = joins_.oldest(node);
  if (oldest == never || blocked_.contains(index)) {
    windows_.erase(index);
  } else {
    windows_[index].set(core_.timers(), window_end(node.window_us, oldest),
                        [this, index] { on_window_end(index); });
  }
}

void GraphExecution::on_window_end(NodeIndex index) {
  const Node& node = graph_.nodes()[index];
  set_active(true);
  windows_.erase(index);
  if (!node.is<EntryNode>()) {
    if (node.join == Join::outer) {
      fire_unmet(index);
    } else {
      joins_.drop_until(node, joins_.oldest(node));
      if (call_ == nullptr) ++scheduler_.dropped_;
    }
    update_window(index);
  }
  after_event();
}

// An outer join goes on with what it has.
void GraphExecution::fire_unmet(NodeIndex index) {
  if (is_in_sequence_ && block_if_out_of_order(index)) {
    overdue_.insert(index);
    return;
  }
  fire(index);
  if (is_in_sequence_) on_step_passed(index);
}

// Whether something waits at a join, for an entry that may yet be fed.
bool GraphExecution::awaits_entry() const {
  const auto entries = std::ranges::count_if(
      windows_, [&](auto& open) { return graph_.nodes()[open.first].template is<EntryNode>(); });
  return entries != 0 && std::ranges::any_of(graph_.nodes(), [&](const Node& node) {
           return std::ranges::any_of(node.incoming, [&](auto edge) { return joins_.holds(edge); });
         });
}

// Fires an outer join that can get nothing more, or fails the call if no output can be reached.
// Returns whether it fired a node.
bool GraphExecution::resolve_dead_ends() {
  const bool is_worth_checking = !is_busy() ||
                                 (joins_.has_skipped_edge() && graph_.rules().outlives_answer()) ||
                                 (!windows_.empty() && (joins_.has_skipped_edge() || is_fed_));
  const bool owes_answer = call_ != nullptr && !scheduler_.signature().is_decoupled;
  if (is_stopped_ || !is_worth_checking || (windows_.empty() && !owes_answer)) return false;

  std::vector<bool> may_emit(graph_.nodes().size());
  for (const NodeIndex node : busy_nodes()) may_emit[node] = true;
  for (const auto& [index, window] : windows_) {
    if (graph_.nodes()[index].is<EntryNode>()) may_emit[index] = true;
  }
  const Reachability reachability(graph_, joins_, std::move(may_emit));
  if (const std::optional<NodeIndex> join = outer_join_to_fire(reachability)) {
    fire_unmet(*join);
    update_window(*join);
    return true;
  }
  if (owes_answer && (!is_busy() || !reachability.may_answer())) {
    const bool needs_no_answer = was_merged_into_batch_ && call_->request.is_side_work;
    finish(needs_no_answer ? Response{.is_empty = true}
                           : Response{.status = no_output_status(reachability)});
  }
  return false;
}

std::optional<NodeIndex> GraphExecution::outer_join_to_fire(
    const Reachability& reachability) const {
  // Joins in a cycle may wait only for one another. Then the first window to end decides.
  std::optional<NodeIndex> first;
  Instant first_end = never;
  for (const auto& [index, window] : windows_) {
    const Node& node = graph_.nodes()[index];
    if (node.join != Join::outer || node.is<EntryNode>()) continue;
    if (!reachability.may_get_more(node)) return index;
    if (const Instant end = window_end(node.window_us, joins_.oldest(node));
        !first || end < first_end) {
      first = index;
      first_end = end;
    }
  }
  return is_busy() || awaits_entry() ? std::nullopt : first;
}

Status GraphExecution::no_output_status(const Reachability& reachability) const {
  const auto [step, why] = reachability.why_no_answer();
  const std::string message = text("in ", graph_.rules().kind, " '", scheduler_.name(),
                                   "', nothing can reach the output: ", why);
  if (!graph_.rules().outlives_answer()) return {Code::internal, message};
  return {Code::step_failed, text(step.empty() ? scheduler_.name() : step, " : ", message)};
}

}  // namespace pyruntime
