// Makes an execution's calls to models and callbacks, and handles their responses and failures.

#include "base/text.h"
#include "core/trace.h"
#include "graph/graph_scheduler.h"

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
  if (!graph_.rules().is_schemaless) adopt_step_sequence(packets, *context_);
  std::shared_ptr<Model> model = scheduler_.model_of(index, *packets.front().context);
  if (model == nullptr) {
    return fail_step(index, {.context = packets.front().context,
                             .status = {Code::unavailable, "its model is not loaded"}});
  }
  if (model != scheduler_.states_[index].bound) scheduler_.calls_unbound_ = true;
  const std::uint16_t format = packets.front().tags.format;
  Request request =
      scheduler_.states_[index].batcher || (graph_.rules().takes_packets && model->takes_packets())
          ? packet_request(std::move(merge(packets)))
          : step_request(step, model->signature(), std::move(packets));
  if (!graph_.rules().is_schemaless && fail_if_input_mismatched(index, model->signature(), request))
    return;
  call(index, std::move(model), std::move(request), format);
}

// An ensemble's wiring guarantees each step its inputs. So if one is missing or has the wrong type,
// the step that should have produced it is at fault, even if that step declares no outputs.
bool GraphExecution::fail_if_input_mismatched(NodeIndex index, const Signature& signature,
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
      const Tensor* given = find_named(request.inputs, input);
      const bool is_missing = given == nullptr;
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

bool GraphExecution::needs_callback(const CallbackNode& callback, const Packet& packet) const {
  if (callback.when == When::always) return true;
  if (packet.is_plain()) return false;
  return callback.when == When::unless_plain ||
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
      call_ == nullptr || call_->request.is_side_work || !scheduler_.delays_answer_[index];
  request.takes_device_outputs = scheduler_.takes_device_outputs(index, call_);
  const std::shared_ptr<StepBatcher>& batcher = scheduler_.states_[index].batcher;
  if (batcher) batcher->send_to(std::exchange(model, batcher));
  // A caller may ask for its own request's trace, with the tensors.
  const bool is_traced = call_ != nullptr && call_->request.trace &&
                         !request.context->is_from_shared_batch &&
                         !(batcher && request.is_side_work);
  if (is_traced) request.trace = call_->request.trace;
  if (call_ != nullptr) {
    request.blocks_worker = call_->request.blocks_worker && scheduler_.delays_answer_[index];
    request.deadline = call_->request.deadline;
    throttle(index, request);
    if (call_->request.due != never && !is_in_sequence_ && !scheduler_.signature().is_decoupled) {
      request.due = scheduler_.step_deadlines_.due_at(index, call_->request.due);
    }
    const Node& node = graph_.nodes()[index];
    if (node.output_prefix && !call_->request.outputs.empty()) {
      (node.is<CallbackNode>() ? request.packet->outputs : request.outputs) =
          names_under(*node.output_prefix, call_->request.outputs);
    }
  }
  StepCall step{.model = model,
                .sent = {.context = request.context, .format = format},
                .bytes = bytes_of(request),
                .started = core_.now()};
  if (const auto* rule = graph_.nodes()[index].as<CallNode>(); rule && rule->timeout_us != 0) {
    step.deadline = after(step.started, microseconds(rule->timeout_us));
  }
  const std::uint64_t tag = first_tag(index) + calls_made_++;
  ++scheduler_.states_[index].open_calls;
  step.call = core_.submit(std::move(model), std::move(request), *this, tag, step.deadline);
  if (is_traced) call_->request.trace->on_step(step.call, index, graph_.nodes()[index].label);
  step_bytes_ += step.bytes;
  steps_.emplace(tag, std::move(step));
}

void GraphExecution::on_response(std::uint64_t tag, Response response) {
  const NodeIndex node = node_of(tag);
  StepCall& step = steps_.at(tag);
  const auto close = [&](std::uint64_t ended, Response&& last) {
    const auto closed = steps_.extract(ended);
    step_bytes_ -= closed.mapped().bytes;
    paused_.erase(ended);
    scheduler_.on_step_call_end(node);
    handle_response(node, closed.mapped(), std::move(last));
  };
  if (!response.is_final) {
    handle_response(node, step, std::move(response));
    fire_reached();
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
  if (blocked_.contains(node) && !out_of_order_.contains(node) && ignores_step_limit(node)) {
    return on_step_capacity(node);
  }
  after_event();
}

void GraphExecution::handle_response(NodeIndex index, const StepCall& step, Response&& response) {
  if (response.is_final && response.status.ok()) {
    timing_ += response.timing;
    timing_.queue = {};  // a graph has no queue of its own
  }
  // It must not be routed as a failure, or load would change the answer.
  if (response.is_too_late) {
    scheduler_.record_firing(index, response.status, core_.now() - step.started);
    return end_at_step(index, std::move(response));
  }
  if (call_ != nullptr && call_->request.due != never && response.status.ok()) {
    scheduler_.step_deadlines_.record(index, core_.now() - step.started);
  }
  const bool is_final = response.is_final;
  const bool is_empty = response.is_empty;
  // A callback's packet goes out of the port that it chose, even if it is a failure.
  const bool is_routed = response.packet && graph_.nodes()[index].is<CallbackNode>();
  Packet packet = response_packet(std::move(response), *step.model, step.sent);
  if (packet.status.code == Code::deadline_exceeded && core_.now() >= step.deadline)
    packet.port = 1;
  if (!graph_.rules().is_schemaless && !packet.parameters.empty())
    apply_sequence_parameters(packet);
  if (is_final) scheduler_.record_firing(index, packet.status, core_.now() - step.started);
  if (!packet.status.ok() && !is_routed) return fail_step(index, std::move(packet));
  const std::size_t produced = packet.bytes();
  produced_bytes_ += produced;
  if (produced > step.bytes + request_overhead_bytes)
    scheduler_.states_[index].growth.has_grown = true;
  // It may be the answer, which `update_reservation` never sees.
  growth_ = std::max(growth_, produced - std::min(produced, request_bytes_));
  if (!is_empty) return emit(index, std::move(packet));
  if (step.model->signature().is_decoupled) return;
  was_merged_into_batch_ = true;
  joins_.skip_outgoing(index);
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
  emit(index, std::move(packet));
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
  failure.status.message.insert(0, text("in ", graph_.rules().kind, " '", scheduler_.name(),
                                        "', step '", graph_.nodes()[index].label, "': "));
  finish(std::move(failure));
}

void GraphExecution::stop() {
  is_stopped_ = true;
  for (const auto& [tag, step] : std::exchange(steps_, {})) {
    core_.cancel(step.call);
    scheduler_.on_step_call_end(node_of(tag));
    scheduler_.record_firing(node_of(tag), {Code::cancelled, {}}, core_.now() - step.started);
  }
  step_bytes_ = 0;
  paused_.clear();
  blocked_.clear();
  leave_sequence();
  windows_.clear();
}

bool GraphExecution::is_stuck(DeadlockSearch& search) const {
  if (deadlocked_step(search)) return true;
  return std::ranges::any_of(steps_, [&](auto& open) {
    return scheduler_.delays_answer_[node_of(open.first)] &&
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
