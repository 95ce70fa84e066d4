#include "graph/execution.h"

#include "base/text.h"
#include "graph/graph_scheduler.h"

namespace pyruntime {
namespace {

Instant window_end(std::uint64_t window_us, Instant start) {
  return window_us == 0 ? never : after(start, microseconds(window_us));
}

}  // namespace

GraphExecution::GraphExecution(GraphScheduler& scheduler, Core& core, CallId id,
                               std::shared_ptr<const Context> context)
    : scheduler_(scheduler),
      graph_(scheduler.graph()),
      core_(core),
      id_(id),
      context_(std::move(context)),
      joins_(graph_) {
  if (context_->tracker && graph_.rules().outlives_answer()) work_.emplace(context_->tracker);
}

void GraphExecution::start(Call& call, bool needs_admission) {
  call_ = &call;
  needs_admission_ = needs_admission;
  set_active(true);
  Request& request = call.request;
  reservation_ = std::move(request.reservation);
  first_reservation_ = reservation_.bytes();
  if (scheduler_.is_stateful() && is_sequence(context_->sequence_id)) {
    join_sequence(request.outputs);
  } else if (!graph_.rules().is_schemaless) {
    joins_.need_only(request.outputs);
  }
  if (graph_.rules().outlives_answer()) {
    for (Tensor& input : request.inputs) {
      if (!input.data.is_borrowed())
        continue;  // a model lends its tensors only until it is answered
      input.data = Storage().copy(input.data.view());
      scheduler_.statistics().copied_bytes += input.data.size();
    }
  }
  Packet packet = request.packet ? std::move(*request.packet)
                                 : Packet{context_, std::move(request.inputs), call.rows};
  request_bytes_ = packet.bytes();
  emit(Graph::input, std::move(packet));
  after_event();
}

void GraphExecution::feed(NodeIndex entry, Packet packet) {
  // A join of several requests continues under the first one's tracker, which the others follow.
  if (const auto& other = packet.context->tracker; work_ && other && other != context_->tracker) {
    other->follow(*context_->tracker);
    edit(packet.context).tracker = context_->tracker;
  }
  set_active(true);
  windows_.erase(entry);
  emit(entry, std::move(packet));
  after_event();
}

void GraphExecution::close_entries() {
  set_active(true);
  for (const NodeIndex entry : graph_.entries()) windows_.erase(entry);
  after_event();
}

void GraphExecution::cancel() {
  breaks_sequence_ = true;
  stop();
  finish(cancelled_response());
  after_event();
}

void GraphExecution::on_step_capacity(NodeIndex node) {
  blocked_.erase(node);
  try_fire(node, true);
  update_flow_control();
  after_event();
}

void GraphExecution::fire_reached() {
  // NOLINTNEXTLINE(modernize-loop-convert): firing adds to it
  for (std::size_t next = 0; next < reached_.size(); ++next) try_fire(reached_[next]);
  reached_.clear();
}

void GraphExecution::try_fire(NodeIndex index, bool has_capacity) {
  const Node& node = graph_.nodes()[index];
  while (!is_stopped_ && joins_.is_met(node) && !blocked_.contains(index)) {
    if (is_in_sequence_ && block_if_out_of_order(index)) break;
    if (std::exchange(has_capacity, false) || !node.is<CallNode>() ||
        scheduler_.step_has_capacity(index) || ignores_step_limit(index)) {
      fire(index);
      if (is_in_sequence_) on_step_passed(index);
    } else {
      blocked_.insert(index);
      scheduler_.states_[index].waiting.push_back(id_);
      update_flow_control();
    }
  }
  update_window(index);
}

void GraphExecution::fire(NodeIndex index) {
  const Node& node = graph_.nodes()[index];
  Packets packets = joins_.take(node);
  if (const auto* step = node.as<CallNode>()) return call_model(index, *step, std::move(packets));
  if (node.is<OutputNode>()) return answer(std::move(packets));

  const auto* keyed = node.as<CollectNode>();
  Packet packet = keyed ? collect(*keyed, std::move(packets)) : std::move(merge(packets));
  if (const auto* callback = node.as<CallbackNode>();
      callback && needs_callback(*callback, packet)) {
    return call(index, callback->model, packet_request(std::move(packet)), 0);
  }
  scheduler_.record_firing(index, packet.status, {});
  if (const auto* split = node.as<SplitNode>()) packet.port = scheduler_.choose_port(*split);
  emit(index, std::move(packet));
}

void GraphExecution::answer(Packets packets) {
  if (call_ == nullptr) return;
  const bool is_from_shared_batch = std::ranges::any_of(
      packets, [](const Packet& one) { return one.context->is_from_shared_batch; });
  // The caller must not see a side step's failure, which may quote other callers' rows.
  if (is_from_shared_batch && !context_->is_from_shared_batch && !call_->request.is_side_work)
    return;
  Response response = graph_response(*call_, std::move(packets));
  response.is_from_shared_batch = is_from_shared_batch;
  if (!scheduler_.signature().is_decoupled) return finish(std::move(response));
  send_answer();
  response.timing = timing_;
  response.is_final = false;
  answer_ = std::move(response);
}

void GraphExecution::send_answer() {
  if (answer_) core_.respond(*call_, std::move(*answer_));
  answer_.reset();
}

void GraphExecution::finish(Response&& response) {
  if (!graph_.rules().outlives_answer()) stop();
  if (call_ == nullptr) return;
  send_answer();
  if (response.status.ok()) scheduler_.statistics().add_execution(call_->weight(), timing_);
  if (needs_admission_) {
    scheduler_.admission_queue_.on_answer(growth_, response.status.ok());
    if (scheduler_.admission_queue_.size() != 0) core_.wake(scheduler_);
  }
  reservation_ = {};  // the backlog counts what outlives the answer
  response.is_final = true;
  response.timing = timing_;
  core_.respond(*std::exchange(call_, nullptr), std::move(response));
}

// Fires what can fire, answers the caller if nothing is left to do, and may destroy the execution.
void GraphExecution::after_event() {
  fire_reached();
  while (resolve_dead_ends()) fire_reached();
  if (work_) work_->update(is_working(), bytes());
  // A tensor on several edges is stored once, so the execution holds no more than it was given.
  if (produced_bytes_ != 0 && call_ != nullptr)
    update_reservation(std::min(bytes(), request_bytes_ + produced_bytes_));
  if (call_ != nullptr) {
    if (is_busy()) return send_answer();
    finish(std::exchange(answer_, {}).value_or(Response{.is_empty = true}));  // a stream has ended
  }
  set_active(is_busy());
  if (is_busy() || awaits_entry()) return scheduler_.update_backlog(*this);
  stop();
  if (work_) work_->finish();
  scheduler_.remove_execution(*this);
}

void GraphExecution::set_active(bool is_active) {
  Origin* origin = context_->origin.get();
  if (origin == nullptr || std::exchange(is_active_, is_active) == is_active) return;
  if (is_active) {
    ++origin->active_executions;
  } else if (--origin->active_executions == 0) {
    GraphScheduler::on_origin_idle(*origin);
  }
}

bool GraphExecution::is_working() const {
  return !blocked_.empty() || std::ranges::any_of(steps_, [&](const auto& open) {
    const auto& [tag, step] = open;
    const auto& batcher = scheduler_.states_[node_of(tag)].batcher;
    if (batcher && batcher->is_filling(step.call)) return false;
    const auto* inner =
        dynamic_cast<const GraphScheduler*>(batcher ? batcher->target() : step.model.get());
    return inner == nullptr || !inner->graph().rules().outlives_answer();
  });
}

void GraphExecution::update_reservation(std::size_t held) {
  const std::size_t beyond = held - std::min(held, request_bytes_);
  if (beyond != 0 && !reservation_.model_quota())
    reservation_ = {scheduler_.model_quota(), Reservation::Kind::work};
  reservation_.resize(first_reservation_ + beyond);
  growth_ = std::max(growth_, beyond);
  if (needs_admission_) scheduler_.admission_queue_.on_growth(growth_);
}

std::size_t GraphExecution::requests() const {
  return is_fed_ ? std::max({std::size_t{1}, steps_.size(), joins_.longest_queue()}) : 1;
}

// The rest is about joins that are only partly met: their time windows, and what happens when
// no more packets can reach them.

void GraphExecution::await_entries(std::uint64_t window_us) {
  is_fed_ = true;
  for (const NodeIndex entry : graph_.entries()) {
    const std::uint64_t own_us = graph_.nodes()[entry].window_us;
    set_window(entry, window_end(own_us != 0 ? own_us : window_us, core_.now()));
  }
}

void GraphExecution::set_window(NodeIndex index, Instant end) {
  windows_[index].set(core_.timers(), end, [this, index] { on_window_end(index); });
}

// Sets or clears the node's timer. Called whenever the packets that wait for the node change.
void GraphExecution::update_window(NodeIndex index) {
  const Node& node = graph_.nodes()[index];
  if (is_stopped_ || (node.window_us == 0 && node.join != Join::outer)) return;
  const Instant oldest = joins_.oldest(node);
  if (oldest == never || blocked_.contains(index)) {
    windows_.erase(index);
  } else {
    set_window(index, window_end(node.window_us, oldest));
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
  const auto is_awaited = [&](NodeIndex entry) { return windows_.contains(entry); };
  return std::ranges::any_of(graph_.entries(), is_awaited) && joins_.longest_queue() != 0;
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
  for (const NodeIndex entry : graph_.entries()) may_emit[entry] = windows_.contains(entry);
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
