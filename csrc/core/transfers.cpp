#include "core/transfers.h"

#include "base/text.h"
#include "core/core.h"
#include "core/host_copies.h"
#include "core/packet.h"
#include "core/trace.h"

namespace pyruntime {
namespace {

// A command for the copy worker is a tensor of bytes, whose name says what to do with them.
Tensor command(std::string verb, const BufferRef& bytes, Parameters parameters = {}) {
  const Shape shape{static_cast<std::int64_t>(bytes.size())};
  return {std::move(verb), DataType::uint8, shape, bytes.share(), std::move(parameters)};
}

Parameters describe(const CudaRange& range) {
  return {{"handle", range.memory->handle},
          {"device", range.memory->device},
          {"is_registered", range.memory->is_registered},
          {"offset", range.offset},
          {"size", range.size}};
}

void each_on_device(Tensors& tensors, Packet* packet, const auto& visit) {
  for (Tensor& tensor : tensors) {
    if (tensor.data.is_on_device()) visit(tensor);
  }
  if (packet == nullptr) return;
  Tensors none;
  each_on_device(packet->tensors, nullptr, visit);
  for (Part& part : packet->parts) each_on_device(none, &part.packet, visit);
}

// Null unless the output goes into a client's GPU memory.
const CudaRange* range_for(const Request& request, const std::string& output) {
  if (!request.cuda_ranges) return nullptr;
  for (const auto& [name, range] : request.cuda_ranges->outputs) {
    if (name == output) return &range;
  }
  return nullptr;
}

bool is_inspected(const Call& call) {
  return call.model->is_cached() || (call.request.trace && call.request.trace->has_tensors());
}

}  // namespace

void Transfers::Transfer::fetch(Tensor& tensor, bool is_preview) {
  commands.push_back(command("fetch", tensor.data));
  destinations.push_back({&tensor.data, is_preview});
}

void Transfers::plan_request(Transfer& transfer) {
  Request& request = transfer.call->request;
  const bool may_stay = transfer.call->model->takes_device_tensors();
  const bool is_read = is_inspected(*transfer.call);
  if (!may_stay || is_read) {
    each_on_device(request.inputs, request.packet.get(),
                   [&](Tensor& tensor) { transfer.fetch(tensor, may_stay); });
  }
  if (!request.cuda_ranges) return;
  for (const auto& [index, range] : request.cuda_ranges->inputs) {
    Tensor& input = request.inputs[index];
    const bool stays = may_stay && input.type != DataType::bytes;
    const char* verb = !stays ? "read_to_host" : is_read ? "read_to_both" : "read";
    transfer.commands.push_back(command(verb, {}, describe(range)));
    transfer.destinations.push_back({&input.data, false});
    if (stays && is_read) transfer.destinations.push_back({&input.data, true});
  }
}

void Transfers::plan_response(Transfer& transfer, Response& response) {
  const Request& request = transfer.call->request;
  for (const Tensor& output : response.outputs) {
    if (range_for(request, output.name) && request.cuda_ranges->filled.contains(output.name)) {
      response.status = {Code::invalid_argument,
                         text("output '", output.name, "': ", range_is_filled)};
      response.outputs.clear();
      return;
    }
  }
  each_on_device(response.outputs, response.packet.get(), [&](Tensor& tensor) {
    const bool may_stay = request.takes_device_outputs || range_for(request, tensor.name);
    if (!may_stay || is_inspected(*transfer.call)) transfer.fetch(tensor, may_stay);
  });
  for (const Tensor& output : response.outputs) {
    // The InferContext tells the client of an output that does not fit.
    const CudaRange* range = range_for(request, output.name);
    if (range != nullptr && output.data.size() <= range->size) {
      transfer.commands.push_back(command("write", output.data, describe(*range)));
      request.cuda_ranges->filled.insert(output.name);
    }
  }
}

// One client's large copy must not delay another's request, unless the model keeps state or order.
// So a client's requests wait only for its own, and its responses only for those of the same call.
Transfers::QueueKey Transfers::queue_of(const Call& call, bool is_response) {
  const void* owner = is_response ? static_cast<const void*>(&call) : call.caller_;
  const bool has_state =
      call.model->is_stateful() || is_sequence(call.request.context->sequence_id);
  if (call.request.parent != 0 || has_state || call.model->preserves_order()) owner = nullptr;
  return {call.model.get(), is_response, owner};
}

bool Transfers::hold(Call& call) {
  Transfer transfer{&call, queue_of(call, false)};
  plan_request(transfer);
  if (transfer.is_idle() && !queues_.contains(transfer.key)) return false;
  call.is_in_transit_ = true;
  enqueue(std::move(transfer));
  return true;
}

bool Transfers::hold(Call& call, Response& response) {
  Transfer transfer{&call, queue_of(call, true)};
  if (call.caller_ != nullptr) plan_response(transfer, response);
  if (transfer.is_idle() && !queues_.contains(transfer.key)) return false;
  call.is_in_transit_ = response.is_final;
  ++call.responses_in_transit_;
  transfer.response = std::move(response);  // its tensors stay at their addresses
  enqueue(std::move(transfer));
  return true;
}

bool Transfers::hold_abandon(const Model& model, const SequenceId& id) {
  const auto queue = queues_.find({&model, false, nullptr});
  if (queue == queues_.end()) return false;
  transfers_.at(queue->second.back()).abandoned.push_back(id);
  return true;
}

void Transfers::enqueue(Transfer transfer) {
  const std::uint64_t tag = ++last_tag_;
  Tensors commands = std::exchange(transfer.commands, {});
  for (const Tensor& one : commands) {
    if (one.name == "write") transfer.call->model->statistics().copied_bytes += one.data.size();
  }
  queues_[transfer.key].push_back(tag);
  transfers_.emplace(tag, std::move(transfer));
  if (commands.empty()) return copy_on_host(tag);
  call_copy_worker(std::move(commands), tag);
}

void Transfers::call_copy_worker(Tensors commands, std::uint64_t tag) {
  Request request{std::make_shared<Context>(), std::move(commands), {}};
  request.takes_device_outputs = true;
  core_.submit(copy_worker_, std::move(request), *this, tag);
}

void Transfers::visit(const CudaRange& range, Done done) {
  invariant(copy_worker_ != nullptr);
  visits_.emplace(++last_tag_, std::move(done));
  Tensors commands;
  commands.push_back(command("visit", {}, describe(range)));
  call_copy_worker(std::move(commands), last_tag_);
}

void Transfers::on_response(std::uint64_t tag, Response response) {
  if (const auto visit = visits_.extract(tag)) return visit.mapped()(response.status);
  Transfer& done = transfers_.at(tag);
  if (response.status.ok()) {
    invariant(response.outputs.size() == done.destinations.size());
    auto output = response.outputs.begin();
    for (Destination& destination : done.destinations) {
      done.call->model->statistics().copied_bytes += output->data.size();
      (destination.is_preview ? destination.bytes : *destination.target) =
          std::move(output++->data);
    }
    return copy_on_host(tag);
  }
  response.status.message.insert(0, "cannot copy a tensor to or from a GPU: ");
  finish(tag, response.status);
}

void Transfers::copy_on_host(std::uint64_t tag) {
  const Transfer& transfer = transfers_.at(tag);
  HostCopies* const copies = transfer.call->request.host_copies.get();
  const auto later = [this, tag](const Status& outcome) { finish(tag, outcome); };
  std::optional<Status> outcome = Status{};
  if (copies != nullptr && !transfer.response) {
    outcome = copies->fill_inputs(later);
  } else if (copies != nullptr && transfer.response && transfer.call->caller_ != nullptr) {
    outcome = copies->write_outputs(transfer.response->outputs, later);
  }
  if (outcome) finish(tag, *outcome);
}

// Passes on all that no longer waits. What is behind another is left to that one's turn.
void Transfers::finish(std::uint64_t tag, const Status& result) {
  Transfer& done = transfers_.at(tag);
  done.outcome = result;
  const QueueKey key = done.key;
  if (queues_.at(key).front() != tag) return;
  for (auto queue = queues_.find(key); queue != queues_.end(); queue = queues_.find(key)) {
    const std::optional<Status> outcome = transfers_.at(queue->second.front()).outcome;
    if (!outcome) return;
    auto node = transfers_.extract(queue->second.front());
    queue->second.pop_front();
    if (queue->second.empty()) queues_.erase(queue);
    Transfer& transfer = node.mapped();
    if (transfer.response) {
      release_response(transfer, *transfer.response, *outcome);
    } else {
      release_request(transfer, *outcome);
      for (const SequenceId& id : transfer.abandoned) transfer.call->model->abandon(id);
    }
  }
}

void Transfers::release_request(Transfer& transfer, const Status& outcome) {
  Call& call = *transfer.call;
  call.is_in_transit_ = false;
  if (!outcome.ok()) {
    for (Tensor& input : call.request.inputs) input.data = {};  // it may be partly filled
    if (call.request.trace) call.request.trace->on_start(call);
    return core_.refuse(call, outcome);
  }
  transfer.swap_previews();
  if (!core_.admit(call)) return;
  transfer.swap_previews();
  call.model->start(call);
  // The model must be told of a cancel that came meanwhile, since that may end a sequence.
  if (call.caller_ == nullptr && call.is_with_model()) call.model->cancel(call);
}

void Transfers::release_response(Transfer& transfer, Response& response, const Status& outcome) {
  Call& call = *transfer.call;
  --call.responses_in_transit_;
  if (!outcome.ok()) {
    transfer.destinations.clear();
    response.status = outcome;
    response.outputs.clear();
    response.packet.reset();
  }
  transfer.swap_previews();
  core_.record(call, response);
  transfer.swap_previews();
  core_.responses_.emplace_back(&call, std::move(response));
}

}  // namespace pyruntime
