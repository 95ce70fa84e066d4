#include "graph/execution.h"

#include <algorithm>

#include "graph/graph_scheduler.h"
#include "graph/packet_conversion.h"

namespace pyruntime {
namespace {

// A model lends its tensors only until it is answered. Returns the bytes copied.
std::size_t copy_borrowed(Tensors& tensors) {
  std::size_t copied = 0;
  for (Tensor& tensor : tensors) {
    if (!tensor.data.is_borrowed()) continue;
    tensor.data = Storage().copy(tensor.data.view());
    copied += tensor.data.size();
  }
  return copied;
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
    scheduler_.statistics().copied_bytes += copy_borrowed(request.inputs);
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
  std::erase_if(windows_,
                [&](auto& open) { return graph_.nodes()[open.first].template is<EntryNode>(); });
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

void GraphExecution::emit(NodeIndex source, Packet&& packet) {
  joins_.deliver(source, std::move(packet), core_.now(), reached_);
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
  // This is a side step's failure, which may quote other callers' rows, so the caller must not see
  // it.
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

}  // namespace pyruntime
