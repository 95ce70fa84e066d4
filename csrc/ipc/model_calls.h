// The server's side of Triton's "business logic scripting": a model's calls to other models.
//
// Each WorkerLink has one ModelCalls, and passes it the worker's `call`, `cancel` and `read`
// messages. It submits each call to the core like a client's request, and returns the responses
// through `SendResponse`. It pauses a stream that the calling model reads too slowly.
#pragma once

#include <functional>
#include <unordered_map>

#include "base/text.h"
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
  std::optional<CallId> start(Message& message, const TakeBytes& take_bytes) {
    const auto id = message.take<ModelCallId>();
    const std::string_view name = message.take_text();
    const auto version = message.take<std::int64_t>();
    const bool takes_stream = message.take<bool>();
    const Call* parent = core_.find(message.take<CallId>());
    const bool blocks_worker = message.take<bool>();
    Request request = take_request(message, take_bytes);
    Message::expect(!open_.contains(id));

    std::shared_ptr<Model> model = core_.registry().find(name, version, *request.context);
    Status refusal;
    if (model == nullptr) {
      refusal = {
          core_.registry().absence(name).code,
          text("Request for unknown model: '", name, "' ",
               version == latest_version ? "" : text("version ", version, " "), "is not ready")};
    } else if (model->signature().is_decoupled && !takes_stream) {
      refusal = {Code::unsupported, text("model '", name, "' is decoupled: pass decoupled=True")};
    }
    if (!refusal.ok()) {
      send_response_(id, {.status = refusal});
      return std::nullopt;
    }

    request.blocks_worker = blocks_worker;
    if (parent != nullptr) {
      request.parent = parent->id;
      request.trace = parent->request.trace;
    }
    std::size_t bytes = request_overhead_bytes;
    for (const Tensor& input : request.inputs) {
      if (!input.data.is_borrowed()) bytes += input.data.size();
    }
    OpenCall& open =
        open_[id] = {.reservation = {model->model_quota(), Reservation::Kind::work, bytes}};
    const CallId call = open.call = core_.submit(std::move(model), std::move(request), *this, id);
    return blocks_worker ? std::optional(call) : std::nullopt;
  }

  void cancel(ModelCallId id) {
    const auto call = open_.extract(id);
    if (!call) return;
    core_.cancel(call.mapped().call);
    send_response_(id, {.status = {Code::cancelled, "the request was cancelled"}});
  }

  // The calling model has read `bytes` more of the call's responses.
  void on_read(ModelCallId id, std::size_t bytes) {
    const auto found = open_.find(id);
    if (found == open_.end()) return;
    OpenCall& open = found->second;
    open.read += bytes;
    if (open.sent < open.read + max_unread_by_model) core_.set_paused(open.call, false);
  }

  // Cancels every call without sending a response, because the worker is dead.
  void close() {
    for (const auto& [id, open] : std::exchange(open_, {})) core_.cancel(open.call);
  }

 private:
  struct OpenCall {
    CallId call = 0;
    Reservation reservation;
    std::size_t sent = 0;  // bytes of responses
    std::size_t read = 0;
  };

  void on_response(std::uint64_t id, Response response) override {
    if (response.is_final) {
      open_.erase(id);
    } else {
      OpenCall& open = open_.at(id);
      open.sent += response.weight();
      if (open.sent >= open.read + max_unread_by_model) core_.set_paused(open.call, true);
    }
    // `TritonError` has no such code, so a model gets the code that a gRPC client would.
    if (response.status.code == Code::step_failed) response.status.code = Code::unknown;
    send_response_(id, response);
  }

  Core& core_;
  SendResponse send_response_;
  std::unordered_map<ModelCallId, OpenCall> open_;
};

}  // namespace pyruntime
