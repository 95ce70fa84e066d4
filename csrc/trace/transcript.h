// The Trace behind `pyruntime verify`. It copies every tensor that one request to a graph passes to
// or from a step.
#pragma once

#include "base/text.h"
#include "core/model.h"
#include "core/packet.h"
#include "core/trace.h"

namespace pyruntime {

class Transcript final : public Trace {
 public:
  static constexpr std::size_t max_bytes = 128 << 20;

  // One call. The packets hold heap copies of the tensors in its request and its response.
  struct Entry {
    CallId parent = 0;                  // zero for the request's own call
    std::optional<std::uint32_t> node;  // of the parent, if that is a graph
    std::string model;
    std::int64_t version = 0;
    Packet request;
    std::optional<Packet> response;
    Duration took{};
  };

  // Stops recording, and returns the calls in order. Throws Error if they did not all fit.
  std::map<CallId, Entry> take() {
    is_open_ = false;
    if (bytes_ > max_bytes) {
      throw Error(Code::invalid_argument,
                  text("the inputs and outputs of the request's steps come to more than ",
                       max_bytes, " bytes, which is all that is recorded; use a smaller input"));
    }
    // A call whose inputs are still leaving a GPU has not started.
    std::erase_if(entries_, [](const auto& one) { return one.second.request.context == nullptr; });
    return std::move(entries_);
  }

  void on_start(const Call& call) override {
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

  void on_step(CallId call, std::uint32_t node, const std::string& /*label*/) override {
    if (is_open_) entries_[call].node = node;
  }

  void on_response(const Call& call, const Response& response, Instant now) override {
    if (!is_open_ || !entries_.contains(call.id)) return;
    Entry& entry = entries_.at(call.id);
    entry.response = Packet{.context = call.request.context,
                            .tensors = copy(response.outputs, response.packet.get()),
                            .status = response.packet ? response.packet->status : response.status};
    entry.took = now - call.arrived;
  }

  bool has_tensors() const override { return true; }
  std::string context(CallId) override { return {}; }

 private:
  bool try_add_bytes(std::size_t bytes) {
    if (is_open_) bytes_ += bytes;
    return is_open_ = is_open_ && bytes_ <= max_bytes;
  }

  // They are copies because a reference would keep the model from overwriting its input.
  Tensors copy(const Tensors& tensors, const Packet* packet) {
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

  std::map<CallId, Entry> entries_;
  std::size_t bytes_ = 0;
  bool is_open_ = true;
};

}  // namespace pyruntime
