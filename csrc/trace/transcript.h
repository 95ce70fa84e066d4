// The Trace behind `pyruntime verify`. It copies every tensor that one request to a graph passes to
// or from a step.
#pragma once

#include <map>
#include <optional>
#include <string>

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
  std::map<CallId, Entry> take();

  void on_start(const Call& call) override;
  void on_step(CallId call, std::uint32_t node, const std::string& label) override;
  void on_response(const Call& call, const Response& response, Instant now) override;
  bool has_tensors() const override { return true; }
  std::string context(CallId) override { return {}; }

 private:
  bool try_add_bytes(std::size_t bytes);
  Tensors copy(const Tensors& tensors, const Packet* packet);

  std::map<CallId, Entry> entries_;
  std::size_t bytes_ = 0;
  bool is_open_ = true;
};

}  // namespace pyruntime
