// The server's side of Triton's "business logic scripting": a model's calls to other models.
//
// Each WorkerLink has one ModelCalls, and passes it the worker's `call`, `cancel` and `read`
// messages. It submits each call to the core like a client's request, and returns the responses
// through `SendResponse`. It pauses a stream that the calling model reads too slowly.
#pragma once

#include <functional>
#include <unordered_map>

#include "core/core.h"
#include "ipc/protocol.h"

namespace pyruntime {

class ModelCalls final : Caller {
 public:
  using SendResponse = std::function<void(ModelCallId, const Response&)>;

  ModelCalls(Core& core, SendResponse send_response)
      : core_(core), send_response_(std::move(send_response)) {}
  ModelCalls(const ModelCalls&) = delete;
  ModelCalls& operator=(const ModelCalls&) = delete;
  ~ModelCalls() { close(); }

  // Starts the call that the message describes. If the worker's current batch is blocked until the
  // call ends, this returns its id, so that the scheduler can detect a deadlock.
  std::optional<CallId> start(Message& message, const TakeBytes& take_bytes);
  void cancel(ModelCallId id);
  // The calling model has read `bytes` more of the call's responses.
  void on_read(ModelCallId id, std::size_t bytes);
  // Cancels every call without sending a response, because the worker is dead.
  void close();

 private:
  struct OpenCall {
    CallId call = 0;
    Reservation reservation;
    std::size_t sent = 0;  // bytes of responses
    std::size_t read = 0;
  };

  void on_response(std::uint64_t id, Response response) override;

  Core& core_;
  SendResponse send_response_;
  std::unordered_map<ModelCallId, OpenCall> open_;
};

}  // namespace pyruntime
