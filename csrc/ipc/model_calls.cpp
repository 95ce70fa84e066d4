#include "ipc/model_calls.h"

#include "base/text.h"

namespace pyruntime {

std::optional<CallId> ModelCalls::start(Message& message, const TakeBytes& take_bytes) {
  const auto id = message.take<ModelCallId>();
  const std::string_view name = message.take_text();
  const auto version = message.take<std::int64_t>();
  const bool takes_stream = message.take_flag();
  const Call* parent = core_.find(message.take<CallId>());
  const bool blocks_worker = message.take_flag();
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

void ModelCalls::cancel(ModelCallId id) {
  const auto call = open_.extract(id);
  if (!call) return;
  core_.cancel(call.mapped().call);
  send_response_(id, {.status = {Code::cancelled, "the request was cancelled"}});
}

void ModelCalls::on_read(ModelCallId id, std::size_t bytes) {
  const auto found = open_.find(id);
  if (found == open_.end()) return;
  OpenCall& open = found->second;
  open.read += bytes;
  if (open.sent < open.read + max_unread_by_model) core_.set_paused(open.call, false);
}

void ModelCalls::close() {
  for (const auto& [id, open] : std::exchange(open_, {})) core_.cancel(open.call);
}

void ModelCalls::on_response(std::uint64_t id, Response response) {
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

}  // namespace pyruntime
