// A run's calls to models and hosts.
#include <algorithm>

#include "base/text.h"
#include "core/trace.h"
#include "graph/graph_scheduler.h"
#include "graph/packet_conversion.h"

namespace pyruntime {
namespace {

std::size_t bytes_of(const Request& request) {
  std::size_t total = request.packet ? request.packet->bytes() : 0;
  for (const Tensor& input : request.inputs) total += input.data.size();
  return total;
}

std::vector<std::string> names_under(std::string_view prefix,
                                     const std::vector<std::string>& names) {
  std::vector<std::string> found;
  for (const std::string& name : names) {
    if (name.starts_with(prefix)) found.push_back(name.substr(prefix.size()));
  }
  return found;
}

}  // namespace

void GraphExecution::call_model(NodeIndex index, const CallNode& step, Packets packets) {
  if (!graph_.rules().is_schemaless) take_marks(packets, *context_);
  std::shared_ptr<Model> model = graph_scheduler_.callee(index, *packets.front().context);
  if (model == nullptr) {
    return fail_step(index, {.context = packets.front().context,
                             .status = {Code::unavailable, "its model is not loaded"}});
  }
  if (model != graph_scheduler_.states_[index].bound) graph_scheduler_.calls_unbound_ = true;
  const std::uint16_t format = packets.front().tags.format;
  Request request = graph_scheduler_.states_[index].batcher ||
                            (graph_.rules().takes_packets && model->takes_packets())
                        ? packet_request(std::move(merge(packets)))
                        : step_request(step, model->signature(), std::move(packets));
  if (!graph_.rules().is_schemaless && end_if_unfit(index, model->signature(), request)) return;
  call(index, std::move(model), std::move(request), format);
}

// An ensemble's wiring promises a step its inputs, so the step that should have given one is at
// fault if it is missing or of another type. That step may declare no outputs to be held to.
bool GraphExecution::end_if_unfit(NodeIndex index, const Signature& signature,
                                  const Request& request) {
  const auto is_alike = [](const Tensor& given, const TensorSpec& spec) {
    return given.type == spec.type && given.name == spec.name;
  };
  if (std::ranges::equal(request.inputs, signature.inputs, is_alike)) return false;
  const Node& reader = graph_.nodes()[index];
  for (const EdgeIndex incoming : reader.incoming) {
    const Edge& edge = graph_.edges()[incoming];
    const auto* producer = graph_.nodes()[edge.source].as<CallNode>();
    if (producer == nullptr) continue;
    for (const auto& [output, input] : edge.tensors) {
      const TensorSpec* spec = signature.input(input);
      const auto given = std::ranges::find(request.inputs, input, &Tensor::name);
      const bool is_missing = given == request.inputs.end();
      if (spec == nullptr || (is_missing ? spec->is_optional : given->type == spec->type)) continue;
      if (!is_missing && given->mismatch) continue;  // the reader's refusal says more
      const std::string problem =
          is_missing ? text("no output '", output, "', which '", reader.label, "' requires")
                     : text("output '", output, "' as ", name_of(given->type), ", but '",
                            reader.label, "' takes ", name_of(spec->type));
      const std::string why = text("model '", producer->model, "' gave ", problem);
      fail_step(edge.source, {.context = request.context, .status = {Code::internal, why, true}});
      return true;
    }
  }
  return false;
}

bool GraphExecution::is_asked(const CallbackNode& host, const Packet& packet) const {
  if (host.when == When::always) return true;
  if (packet.is_plain()) return false;
  return host.when == When::unless_plain ||
         (packet.status.ok() && call_ != nullptr && !call_->request.packet);
}

void GraphExecution::call(NodeIndex index, std::shared_ptr<Model> model, Request&& request,
                          std::uint16_t format) {
  if (const std::uint32_t most = graph_.rules().max_visits; most != 0 && ++visits_[index] > most) {
    const std::string why =
        text("it has run ", most, most == 1 ? " time" : " times",
             " for this request, which is all that the ", graph_.rules().kind, " allows");
    return fail_step(index, {.context = request.context, .status = {Code::internal, why}});
  }
  request.parent = id_;
  request.is_step = true;
  request.is_side_work =
      call_ == nullptr || call_->request.is_side_work || !graph_scheduler_.delays_answer_[index];
  request.takes_device_outputs = graph_scheduler_.takes_device_outputs(index, call_);
  const std::shared_ptr<StepBatcher>& batcher = graph_scheduler_.states_[index].batcher;
  if (batcher) batcher->send_to(std::exchange(model, batcher));
  // A caller may ask for its own request's trace, with the tensors.
  const bool is_traced = call_ != nullptr && call_->request.trace &&
                         !request.context->is_from_shared_batch &&
                         !(batcher && request.is_side_work);
  if (is_traced) request.trace = call_->request.trace;
  if (call_ != nullptr) {
    request.blocks_worker = call_->request.blocks_worker && graph_scheduler_.delays_answer_[index];
    request.deadline = call_->request.deadline;
    throttle(index, request);
    if (call_->request.due != never && !is_in_sequence_ &&
        !graph_scheduler_.signature().is_decoupled) {
      request.due = graph_scheduler_.step_deadlines_.due_at(index, call_->request.due);
    }
    const Node& node = graph_.nodes()[index];
    if (node.output_prefix && !call_->request.outputs.empty()) {
      (node.is<CallbackNode>() ? request.packet->outputs : request.outputs) =
          names_under(*node.output_prefix, call_->request.outputs);
    }
  }
  Step step{.model = model,
            .sent = {.context = request.context, .format = format},
            .bytes = bytes_of(request),
            .started = core_.now()};
  if (const auto* rule = graph_.nodes()[index].as<CallNode>(); rule && rule->timeout_us != 0) {
    step.deadline = after(step.started, microseconds(rule->timeout_us));
  }
  const std::uint64_t tag = first_tag(index) + calls_made_++;
  graph_scheduler_.take_room(index);
  step.call = core_.submit(std::move(model), std::move(request), *this, tag, step.deadline);
  if (is_traced) call_->request.trace->on_step(step.call, index, graph_.nodes()[index].label);
  step_bytes_ += step.bytes;
  steps_.emplace(tag, std::move(step));
}

void GraphExecution::on_response(std::uint64_t tag, Response response) {
  const NodeIndex node = node_of(tag);
  Step& step = steps_.at(tag);
  const auto close = [&](std::uint64_t ended, Response&& last) {
    const auto closed = steps_.extract(ended);
    step_bytes_ -= closed.mapped().bytes;
    paused_.erase(ended);
    graph_scheduler_.free_room(node);
    pass_on(node, closed.mapped(), std::move(last));
  };
  if (!response.is_final) {
    pass_on(node, step, std::move(response));
    advance();
    pause_if_due(tag);
  } else if (step.model->signature().is_decoupled || graph_.rules().is_schemaless ||
             !response.status.ok() || steps_.size() == 1 /* none is before it */) {
    close(tag, std::move(response));
  } else {
    // A step after a stream keeps the stream's order, so that a join pairs what belongs together.
    step.held = std::move(response);
    for (;;) {
      const auto oldest = steps_.lower_bound(first_tag(node));
      if (oldest == steps_.end() || node_of(oldest->first) != node) break;
      std::optional<Response> ready = std::move(oldest->second.held);
      if (!ready) break;
      close(oldest->first, std::move(*ready));
    }
  }
  if (blocked_.contains(node) && !out_of_turn_.contains(node) && needs_no_room(node)) {
    return retry(node);
  }
  conclude();
}

void GraphExecution::pass_on(NodeIndex index, const Step& step, Response&& response) {
  if (response.is_final && response.status.ok()) {
    timing_ += response.timing;
    timing_.queue = {};  // a graph has no queue of its own
  }
  if (response.is_too_late) {  // no dialect may route around that, or it would answer otherwise
    graph_scheduler_.count(index, response.status, core_.now() - step.started);
    return end_at_step(index, std::move(response));
  }
  if (call_ != nullptr && call_->request.due != never && response.status.ok()) {
    graph_scheduler_.step_deadlines_.record(index, core_.now() - step.started);
  }
  const bool is_final = response.is_final;
  const bool is_empty = response.is_empty;
  // A host's own packet goes where the host says, even if it is a failure.
  const bool is_routed = response.packet && graph_.nodes()[index].is<CallbackNode>();
  Packet packet = response_packet(std::move(response), *step.model, step.sent);
  if (packet.status.code == Code::deadline_exceeded && core_.now() >= step.deadline)
    packet.port = 1;
  if (!graph_.rules().is_schemaless && !packet.parameters.empty()) mark_sequence(packet);
  if (is_final) graph_scheduler_.count(index, packet.status, core_.now() - step.started);
  if (!packet.status.ok() && !is_routed) return fail_step(index, std::move(packet));
  const std::size_t made = packet.bytes();
  made_bytes_ += made;
  if (made > step.bytes + request_overhead_bytes)
    graph_scheduler_.states_[index].growth.has_grown = true;
  growth_ = std::max(growth_, made - std::min(made, request_bytes_));  // it may be the answer
  if (!is_empty) return yield(index, std::move(packet));
  if (step.model->signature().is_decoupled) return;
  was_gathered_ = true;
  joins_.withhold(index);
}

void GraphExecution::fail_step(NodeIndex index, Packet packet) {
  const Node& node = graph_.nodes()[index];
  const auto* step = node.as<CallNode>();
  Status& status = packet.status;
  if (context_->sequence_start || context_->sequence_end) breaks_sequence_ = true;
  const NodeIndex blamed = step_to_blame(index, status);
  if (step == nullptr || step->on_error == OnError::end) {
    return end_at_step(blamed, {.status = std::move(status)});
  }
  if (step->on_error == OnError::blame) {
    if (!status.is_bad_output) status.code = Code::step_failed;
    status.message.insert(0, text(graph_.nodes()[blamed].label, " : "));
  }
  yield(index, std::move(packet));
}

// The step itself, unless it refused an earlier step's output. An outer graph may have that step.
NodeIndex GraphExecution::step_to_blame(NodeIndex index, Status& status) const {
  if (!status.producer) return index;
  std::vector<NodeIndex> readers{index};
  for (std::size_t next = 0; next < readers.size(); ++next) {
    for (const EdgeIndex edge : graph_.nodes()[readers[next]].incoming) {
      const NodeIndex source = graph_.edges()[edge].source;
      const auto* step = graph_.nodes()[source].as<CallNode>();
      if (step != nullptr && status.blames(step->model)) {
        status.producer.reset();
        return source;
      }
      if (std::ranges::count(readers, source) == 0) readers.push_back(source);
    }
  }
  return index;
}

void GraphExecution::end_at_step(NodeIndex index, Response failure) {
  stop();
  failure.status.message.insert(0, text("in ", graph_.rules().kind, " '", graph_scheduler_.name(),
                                        "', step '", graph_.nodes()[index].label, "': "));
  finish(std::move(failure));
}

void GraphExecution::stop() {
  is_stopped_ = true;
  for (const auto& [tag, step] : std::exchange(steps_, {})) {
    core_.cancel(step.call);
    graph_scheduler_.free_room(node_of(tag));
    graph_scheduler_.count(node_of(tag), {Code::cancelled, {}}, core_.now() - step.started);
  }
  step_bytes_ = 0;
  paused_.clear();
  blocked_.clear();
  leave_sequence();
  windows_.clear();
}

bool GraphExecution::is_stuck(DeadlockSearch& search) const {
  if (vain_turn(search)) return true;
  return std::ranges::any_of(steps_, [&](auto& open) {
    return graph_scheduler_.delays_answer_[node_of(open.first)] &&
           core_.is_stuck(open.second.call, search);
  });
}

bool GraphExecution::is_calling(NodeIndex index) const {
  const auto oldest = steps_.lower_bound(first_tag(index));
  return oldest != steps_.end() && node_of(oldest->first) == index;
}

std::vector<NodeIndex> GraphExecution::busy_nodes() const {
  std::vector<NodeIndex> nodes(blocked_.begin(), blocked_.end());
  for (auto step = steps_.begin(); step != steps_.end();) {
    nodes.push_back(node_of(step->first));
    step = steps_.lower_bound(first_tag(nodes.back() + 1));
  }
  return nodes;
}

}  // namespace pyruntime
