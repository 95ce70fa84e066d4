// The calls that one worker's model makes to other models: Triton's "business logic scripting".
#pragma once

#include <functional>
#include <unordered_map>

#include "core/core.h"
#include "ipc/protocol.h"

namespace pyruntime {

class ModelCalls final : Caller {
 public:
  using Answer = std::function<void(ModelCallId, const Response&)>;

  ModelCalls(Core& core, Answer answer) : core_(core), answer_(std::move(answer)) {}
  ModelCalls(const ModelCalls&) = delete;
  ModelCalls& operator=(const ModelCalls&) = delete;
  ~ModelCalls() { close(); }

  // Starts the call that the message describes. Returns it if the worker's batch waits for it.
  std::optional<CallId> start(Message& message, const TakeBytes& take_bytes);
  void cancel(ModelCallId id);
  void on_read(ModelCallId id, std::size_t bytes);
  // Cancels every call, and answers none.
  void close();

 private:
  struct Open {
    CallId call = 0;
    Reservation reservation;
    std::size_t sent = 0;  // bytes of responses
    std::size_t read = 0;
  };

  void on_response(std::uint64_t id, Response response) override;

  Core& core_;
  Answer answer_;
  std::unordered_map<ModelCallId, Open> open_;
};

}  // namespace pyruntime
