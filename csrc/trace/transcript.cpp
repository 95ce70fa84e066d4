#include "trace/transcript.h"

#include <utility>

#include "base/text.h"
#include "core/model.h"

namespace pyruntime {

std::map<CallId, Transcript::Entry> Transcript::take() {
  is_open_ = false;
  if (bytes_ > max_bytes) {
    throw Error(Code::invalid_argument,
                text("the inputs and outputs of the request's steps come to more than ", max_bytes,
                     " bytes, which is all that is recorded; use a smaller input"));
  }
  // A call whose inputs are still leaving a GPU has not started.
  std::erase_if(entries_, [](const auto& one) { return one.second.request.context == nullptr; });
  return std::move(entries_);
}

void Transcript::on_start(const Call& call) {
  if (!try_add_bytes(sizeof(Entry))) return;
  const Request& request = call.request;
  Entry& entry = entries_[call.id];
  entry.parent = request.parent;
  entry.model = call.model->name();
  entry.version = call.model->version();
  entry.request = {.context = request.context,
                   .tensors = copy(request.inputs, request.packet.get()),
                   .outputs = request.outputs};
}

void Transcript::on_step(CallId call, std::uint32_t node, const std::string& /*label*/) {
  if (is_open_) entries_[call].node = node;
}

void Transcript::on_response(const Call& call, const Response& response, Instant now) {
  if (!is_open_ || !entries_.contains(call.id)) return;
  Entry& entry = entries_.at(call.id);
  entry.response = Packet{.context = call.request.context,
                          .tensors = copy(response.outputs, response.packet.get()),
                          .status = response.packet ? response.packet->status : response.status};
  entry.took = now - call.arrived;
}

bool Transcript::try_add_bytes(std::size_t bytes) {
  if (is_open_) bytes_ += bytes;
  return is_open_ = is_open_ && bytes_ <= max_bytes;
}

// They are copies because a reference would keep the model from overwriting its input.
Tensors Transcript::copy(const Tensors& tensors, const Packet* packet) {
  if (packet != nullptr) return copy(packet->all_tensors(), nullptr);
  Tensors copies;
  for (const Tensor& one : tensors) {
    if (one.data.is_on_device()) continue;  // it could not be fetched, and its call fails
    if (!try_add_bytes(sizeof(Tensor) + one.name.size() + one.data.size())) break;
    copies.push_back(
        {one.name, one.type, one.shape, Storage().copy(one.data.view()), one.parameters});
  }
  return copies;
}

}  // namespace pyruntime
