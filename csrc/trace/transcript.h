// Every tensor that one request to a graph passes to or from a step, for `pyruntime.verify`.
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

  // The packets are copies, on the heap, of what is tensors in the request and in its response.
  struct Entry {
    CallId parent = 0;                  // zero for the request's own call
    std::optional<std::uint32_t> node;  // of the parent, if that is a graph
    std::string model;
    std::int64_t version = 0;
    Packet request;
    std::optional<Packet> response;
    Duration took{};
  };

  // In the order of the calls. Nothing more is recorded. Throws Error if they did not all fit.
  std::map<CallId, Entry> take();

  void on_start(const Call& call) override;
  void on_step(CallId call, std::uint32_t node, const std::string& label) override;
  void on_response(const Call& call, const Response& response, Instant now) override;
  bool has_tensors() const override { return true; }
  std::string context(CallId) override { return {}; }

 private:
  bool make_room(std::size_t bytes);
  Tensors copy(const Tensors& tensors, const Packet* packet);

  std::map<CallId, Entry> entries_;
  std::size_t bytes_ = 0;
  bool is_open_ = true;
};

}  // namespace pyruntime
