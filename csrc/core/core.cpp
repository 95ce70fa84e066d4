#include "core/core.h"

#include "core/text.h"

namespace pyruntime {

CallId Core::submit(std::shared_ptr<Model> model, Request request, Caller& caller,
                    std::uint64_t tag, Instant deadline) {
  Call& call = calls_[++last_id_];
  call.id = last_id_;
  call.model = std::move(model);
  call.request = std::move(request);
  call.arrived = now_;
  call.caller_ = &caller;
  call.tag_ = tag;
  try {
    call.rows = call.model->signature().admit(call.request, call.model->name());
  } catch (const Error& error) {
    finish(call, {.status = error.status()});
    return call.id;
  }
  call.deadline_.set(timers_, deadline, [this, &call] { expire(call); });
  call.model->start(call);
  return call.id;
}

void Core::cancel(CallId id) {
  const auto found = calls_.find(id);
  if (found == calls_.end() || found->second.caller_ == nullptr) return;
  Call& call = found->second;
  call.caller_ = nullptr;
  call.deadline_.clear();
  if (!call.is_finished_) call.model->cancel(call);
}

void Core::expire(Call& call) {
  Caller& caller = *call.caller_;
  cancel(call.id);
  const std::string why =
      text("the deadline passed before model '", call.model->name(), "' answered");
  caller.on_response(call.tag_, {.status = {Code::deadline_exceeded, why}});
}

void Core::finish(Call& call, Response response) {
  invariant(!call.is_finished_);
  call.is_finished_ = true;
  call.deadline_.clear();
  call.request.inputs.clear();
  if (!response.status.ok()) response.outputs.clear();
  response.rows = call.rows;
  present(*call.model, response.outputs);
  call.model->statistics().add_request(response, call.arrived, now_);
  finished_.emplace_back(&call, std::move(response));
}

void Core::present(Model& model, Tensors& outputs) {
  for (Tensor& tensor : outputs) {
    const auto problem = model.signature().present(tensor);
    if (problem && model.reported_outputs_.insert(tensor.name).second) {
      warn_(text("model '", model.name(), "': output '", tensor.name, "' ", *problem));
    }
  }
}

void Core::wake(Model& model) {
  if (!std::exchange(model.is_awake_, true)) awake_.push_back(model.shared_from_this());
}

void Core::settle() {
  while (deliver_one() || timers_.fire_one(now_) || dispatch_one()) {
  }
}

bool Core::deliver_one() {
  if (finished_.empty()) return false;
  auto [finished, response] = std::move(finished_.front());
  finished_.pop_front();
  const auto node = calls_.extract(finished->id);
  const Call& call = node.mapped();
  if (call.caller_ != nullptr) call.caller_->on_response(call.tag_, std::move(response));
  return true;
}

bool Core::dispatch_one() {
  if (awake_.empty()) return false;
  const std::shared_ptr<Model> model = std::move(awake_.front());
  awake_.pop_front();
  model->is_awake_ = false;
  model->dispatch();
  return true;
}

}  // namespace pyruntime
