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

GraphExecution::GraphExecution(GraphScheduler& graph_scheduler, Core& core, CallId id,
                               std::shared_ptr<const Context> context)
    : graph_scheduler_(graph_scheduler),
      graph_(graph_scheduler.graph()),
      core_(core),
      id_(id),
      context_(std::move(context)),
      joins_(graph_) {
  if (context_->tracker && graph_.rules().outlives_answer()) work_.emplace(context_->tracker);
}

void GraphExecution::start(Call& call, bool has_place) {
  call_ = &call;
  has_place_ = has_place;
  set_active(true);
  Request& request = call.request;
  reservation_ = std::move(request.reservation);
  first_reservation_ = reservation_.bytes();
  if (graph_scheduler_.is_stateful() && is_sequence(context_->sequence_id)) {
    join_sequence(request.outputs);
  } else if (!graph_.rules().is_schemaless) {
    joins_.need_only(request.outputs);
  }
  if (graph_.rules().outlives_answer()) {
    graph_scheduler_.statistics().copied_bytes += copy_borrowed(request.inputs);
  }
  Packet packet = request.packet ? std::move(*request.packet)
                                 : Packet{context_, std::move(request.inputs), call.rows};
  request_bytes_ = packet.bytes();
  yield(Graph::input, std::move(packet));
  conclude();
}

void GraphExecution::feed(NodeIndex entry, Packet packet) {
  // All that comes of a join of several requests is counted under the first one's receipt.
  if (const auto& other = packet.context->tracker; work_ && other && other != context_->tracker) {
    other->follow(*context_->tracker);
    auto context = std::make_shared<Context>(*packet.context);
    context->tracker = context_->tracker;
    packet.context = std::move(context);
  }
  set_active(true);
  windows_.erase(entry);
  yield(entry, std::move(packet));
  conclude();
}

void GraphExecution::close_entries() {
  set_active(true);
  std::erase_if(windows_,
                [&](auto& open) { return graph_.nodes()[open.first].template is<EntryNode>(); });
  conclude();
}

void GraphExecution::cancel() {
  breaks_sequence_ = true;
  stop();
  finish({.status = {Code::cancelled, "the request was cancelled"}});
  conclude();
}

void GraphExecution::retry(NodeIndex node) {
  blocked_.erase(node);
  fire(node, true);
  update_flow_control();
  conclude();
}

void GraphExecution::yield(NodeIndex source, Packet&& packet) {
  joins_.deliver(source, std::move(packet), core_.now(), reached_);
}

void GraphExecution::advance() {
  // NOLINTNEXTLINE(modernize-loop-convert): firing adds to it
  for (std::size_t next = 0; next < reached_.size(); ++next) fire(reached_[next]);
  reached_.clear();
}

void GraphExecution::fire(NodeIndex index, bool has_turn) {
  const Node& node = graph_.nodes()[index];
  while (!is_stopped_ && joins_.is_met(node) && !blocked_.contains(index)) {
    if (is_in_sequence_ && must_wait_turn(index)) break;
    if (std::exchange(has_turn, false) || !node.is<CallNode>() ||
        graph_scheduler_.has_room(index) || needs_no_room(index)) {
      act(index);
      if (is_in_sequence_) pass_turn(index);
    } else {
      blocked_.insert(index);
      graph_scheduler_.wait_for_room(index, id_);
      update_flow_control();
    }
  }
  watch(index);
}

void GraphExecution::act(NodeIndex index) {
  const Node& node = graph_.nodes()[index];
  Packets packets = joins_.take(node);
  if (const auto* step = node.as<CallNode>()) return call_model(index, *step, std::move(packets));
  if (node.is<OutputNode>()) return answer(std::move(packets));

  const auto* keyed = node.as<CollectNode>();
  Packet packet = keyed ? collect(*keyed, std::move(packets)) : std::move(merge(packets));
  if (const auto* host = node.as<CallbackNode>(); host && is_asked(*host, packet)) {
    return call(index, host->host, packet_request(std::move(packet)), 0);
  }
  graph_scheduler_.count(index, packet.status, {});
  if (const auto* split = node.as<SplitNode>()) packet.port = graph_scheduler_.draw(*split);
  yield(index, std::move(packet));
}

void GraphExecution::answer(Packets packets) {
  if (call_ == nullptr) return;
  const bool is_from_shared_batch = std::ranges::any_of(
      packets, [](const Packet& one) { return one.context->is_from_shared_batch; });
  // It is the failure of a side step, which may quote the rows of its batch.
  if (is_from_shared_batch && !context_->is_from_shared_batch && !call_->request.is_side_work)
    return;
  Response response = graph_response(*call_, std::move(packets));
  response.is_from_shared_batch = is_from_shared_batch;
  if (!graph_scheduler_.signature().is_decoupled) return finish(std::move(response));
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
  if (response.status.ok()) graph_scheduler_.statistics().add_execution(call_->weight(), timing_);
  if (has_place_) {
    graph_scheduler_.admission_queue_.on_answer(growth_, response.status.ok());
    if (graph_scheduler_.admission_queue_.size() != 0) core_.wake(graph_scheduler_);
  }
  reservation_ = {};  // what outlives the answer is the backlog's to bound
  response.is_final = true;
  response.timing = timing_;
  core_.respond(*std::exchange(call_, nullptr), std::move(response));
}

// Follows every event.
void GraphExecution::conclude() {
  advance();
  while (resolve_silence()) advance();
  if (work_) work_->update(is_working(), bytes());
  // A tensor that goes several ways is one tensor, so a run holds no more than it was given.
  if (made_bytes_ != 0 && call_ != nullptr) weigh(std::min(bytes(), request_bytes_ + made_bytes_));
  if (call_ != nullptr) {
    if (is_busy()) return send_answer();
    finish(std::exchange(answer_, {}).value_or(Response{.is_empty = true}));  // a stream has ended
  }
  set_active(is_busy());
  if (is_busy() || awaits_entry()) return graph_scheduler_.keep(*this);
  stop();
  if (work_) work_->finish();
  graph_scheduler_.forget(*this);
}

void GraphExecution::set_active(bool is_active) {
  Origin* origin = context_->origin.get();
  if (origin == nullptr || std::exchange(is_active_, is_active) == is_active) return;
  if (is_active) {
    ++origin->active_runs;
  } else if (--origin->active_runs == 0) {
    GraphScheduler::on_quiet(*origin);
  }
}

bool GraphExecution::is_working() const {
  return !blocked_.empty() || std::ranges::any_of(steps_, [&](const auto& open) {
    const auto& [tag, step] = open;
    const auto& batcher = graph_scheduler_.states_[node_of(tag)].batcher;
    if (batcher && batcher->is_filling(step.call)) return false;
    const auto* inner =
        dynamic_cast<const GraphScheduler*>(batcher ? batcher->target() : step.model.get());
    return inner == nullptr || !inner->graph().rules().outlives_answer();
  });
}

void GraphExecution::weigh(std::size_t held) {
  const std::size_t beyond = held - std::min(held, request_bytes_);
  if (beyond != 0 && !reservation_.model_quota())
    reservation_ = {graph_scheduler_.model_quota(), Reservation::Kind::work};
  reservation_.resize(first_reservation_ + beyond);
  growth_ = std::max(growth_, beyond);
  if (has_place_) graph_scheduler_.admission_queue_.on_growth(growth_);
}

std::size_t GraphExecution::requests() const {
  return is_fed_ ? std::max({std::size_t{1}, steps_.size(), joins_.longest_queue()}) : 1;
}

}  // namespace pyruntime
