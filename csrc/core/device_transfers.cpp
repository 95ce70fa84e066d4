#include "core/device_transfers.h"

#include <algorithm>

#include "base/text.h"
#include "core/core.h"
#include "core/packet.h"
#include "core/trace.h"

namespace pyruntime {
namespace {

// The mover deals in bytes. A tensor's name says what to do with it.
Tensor order(std::string verb, const BufferRef& bytes, Parameters parameters = {}) {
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
  each_on_device(packet->tensors, nullptr, visit);
  for (Part& part : packet->parts) {
    Tensors none;
    each_on_device(none, &part.packet, visit);
  }
}

// Null unless the output goes into a client's GPU memory.
const CudaRange* range_for(const Request& request, const std::string& output) {
  if (!request.cuda_ranges) return nullptr;
  for (const auto& [name, range] : request.cuda_ranges->outputs) {
    if (name == output) return &range;
  }
  return nullptr;
}

bool is_watched(const Call& call) {
  return call.model->is_cached() || (call.request.trace && call.request.trace->has_tensors());
}

}  // namespace

void DeviceTransfers::Transit::fetch(Tensor& tensor, bool is_glimpse) {
  orders.push_back(order("fetch", tensor.data));
  arrivals.push_back({&tensor.data, is_glimpse});
}

void DeviceTransfers::Transit::swap_glimpses() {
  for (Arrival& arrival : arrivals) {
    if (arrival.is_glimpse) std::swap(*arrival.place, arrival.bytes);
  }
}

void DeviceTransfers::plan_request(Transit& transit) {
  Request& request = transit.call->request;
  const bool may_stay = transit.call->model->takes_device_tensors();
  const bool is_read = is_watched(*transit.call);
  if (!may_stay || is_read) {
    each_on_device(request.inputs, request.packet.get(),
                   [&](Tensor& tensor) { transit.fetch(tensor, may_stay); });
  }
  if (!request.cuda_ranges) return;
  for (const auto& [index, range] : request.cuda_ranges->inputs) {
    Tensor& input = request.inputs[index];
    const bool stays = may_stay && input.type != DataType::bytes;
    const char* verb = !stays ? "read_to_host" : is_read ? "read_to_both" : "read";
    transit.orders.push_back(order(verb, {}, describe(range)));
    transit.arrivals.push_back({&input.data, false});
    if (stays && is_read) transit.arrivals.push_back({&input.data, true});
  }
}

void DeviceTransfers::plan_response(Transit& transit, Response& response) {
  const Request& request = transit.call->request;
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
    if (!may_stay || is_watched(*transit.call)) transit.fetch(tensor, may_stay);
  });
  for (const Tensor& output : response.outputs) {
    // The InferContext tells the client of an output that does not fit.
    const CudaRange* range = range_for(request, output.name);
    if (range != nullptr && output.data.size() <= range->size) {
      transit.orders.push_back(order("write", output.data, describe(*range)));
      request.cuda_ranges->filled.insert(output.name);
    }
  }
}

bool DeviceTransfers::hold(Call& call) {
  Transit transit{&call};
  plan_request(transit);
  if (transit.orders.empty() && !lanes_.contains(transit.lane())) return false;
  call.is_in_transit_ = true;
  depart(std::move(transit));
  return true;
}

bool DeviceTransfers::hold(Call& call, Response& response) {
  Transit transit{&call};
  if (call.caller_ != nullptr) plan_response(transit, response);
  if (transit.orders.empty() && !lanes_.contains({call.model.get(), true})) return false;
  call.is_in_transit_ = response.is_final;
  ++call.responses_in_transit_;
  transit.response = std::move(response);  // its tensors stay at their addresses
  depart(std::move(transit));
  return true;
}

bool DeviceTransfers::hold_abandon(const Model& model, const SequenceId& id) {
  const auto queue = lanes_.find({&model, false});
  if (queue == lanes_.end()) return false;
  transits_.at(queue->second.back()).abandoned.push_back(id);
  return true;
}

void DeviceTransfers::depart(Transit transit) {
  const std::uint64_t tag = ++last_tag_;
  Tensors orders = std::exchange(transit.orders, {});
  if (orders.empty()) transit.outcome.emplace();
  for (const Tensor& one : orders) {
    if (one.name == "write") transit.call->model->statistics().copied_bytes += one.data.size();
  }
  lanes_[transit.lane()].push_back(tag);
  transits_.emplace(tag, std::move(transit));
  if (!orders.empty()) call_copy_worker(std::move(orders), tag);
}

void DeviceTransfers::call_copy_worker(Tensors orders, std::uint64_t tag) {
  Request request{std::make_shared<Context>(), std::move(orders), {}};
  request.takes_device_outputs = true;
  core_.submit(copy_worker_, std::move(request), *this, tag);
}

void DeviceTransfers::visit(const CudaRange& range, Done done) {
  visits_.emplace(++last_tag_, std::move(done));
  Tensors orders;
  orders.push_back(order("visit", {}, describe(range)));
  call_copy_worker(std::move(orders), last_tag_);
}

void DeviceTransfers::on_response(std::uint64_t tag, Response response) {
  if (const auto visit = visits_.extract(tag)) return visit.mapped()(response.status);
  Transit& arrived = transits_.at(tag);
  if (response.status.ok()) {
    invariant(response.outputs.size() == arrived.arrivals.size());
    auto output = response.outputs.begin();
    for (Arrival& arrival : arrived.arrivals) {
      arrived.call->model->statistics().copied_bytes += output->data.size();
      (arrival.is_glimpse ? arrival.bytes : *arrival.place) = std::move(output++->data);
    }
  } else {
    response.status.message.insert(0, "cannot copy a tensor to or from a GPU: ");
  }
  arrived.outcome = std::move(response.status);

  const Lane lane = arrived.lane();
  for (auto queue = lanes_.find(lane); queue != lanes_.end(); queue = lanes_.find(lane)) {
    const std::optional<Status> outcome = transits_.at(queue->second.front()).outcome;
    if (!outcome) return;
    auto node = transits_.extract(queue->second.front());
    queue->second.pop_front();
    if (queue->second.empty()) lanes_.erase(queue);
    Transit& transit = node.mapped();
    if (transit.response) {
      release_response(transit, *transit.response, *outcome);
    } else {
      release_request(transit, *outcome);
      for (const SequenceId& id : transit.abandoned) transit.call->model->abandon(id);
    }
  }
}

void DeviceTransfers::release_request(Transit& transit, const Status& outcome) {
  Call& call = *transit.call;
  call.is_in_transit_ = false;
  if (!outcome.ok()) {
    if (call.request.trace) call.request.trace->on_start(call);
    return core_.refuse(call, outcome);
  }
  transit.swap_glimpses();
  if (!core_.admit(call)) return;
  transit.swap_glimpses();
  call.model->start(call);
  // The model must hear of a cancel that came meanwhile, since that may end a sequence.
  if (call.caller_ == nullptr && call.is_with_model()) call.model->cancel(call);
}

void DeviceTransfers::release_response(Transit& transit, Response& response,
                                       const Status& outcome) {
  Call& call = *transit.call;
  --call.responses_in_transit_;
  if (!outcome.ok()) {
    transit.arrivals.clear();
    response.status = outcome;
    response.outputs.clear();
    response.packet.reset();
  }
  transit.swap_glimpses();
  core_.record(call, response);
  transit.swap_glimpses();
  core_.responses_.emplace_back(&call, std::move(response));
}

}  // namespace pyruntime
