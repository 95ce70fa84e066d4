#include "core/core.h"

#include "base/text.h"
#include "core/host_copies.h"
#include "core/trace.h"

namespace pyruntime {
namespace {

// The core is not told when clients read their responses. So a model that is paused because of
// unread responses checks again this often.
constexpr Duration pause_check_period = std::chrono::milliseconds(5);

}  // namespace

Model::Model(Core& core, std::string name, std::int64_t version, Signature signature)
    : core_(core),
      name_(std::move(name)),
      version_(version),
      signature_(std::move(signature)),
      model_quota_(std::make_shared<ModelQuota>(core.memory_limiter())) {}

CallId Core::submit(std::shared_ptr<Model> model, Request request, Caller& caller,
                    std::uint64_t tag, Instant deadline) {
  Call& call = calls_[++last_id_];
  call.id = last_id_;
  call.model = std::move(model);
  call.request = std::move(request);
  call.request.deadline = std::min(call.request.deadline, deadline);
  if (call.request.parent == 0) call.request.due = deadline;
  call.caller_ = &caller;
  call.tag_ = tag;
  if (call.request.context->tracker) retries_.on_submit(call);
  start(call, deadline);
  return call.id;
}

void Core::start(Call& call, Instant deadline) {
  call.arrived = now_;
  call.progress_.since = now_;
  ++call.model->open_calls_;
  call.deadline_.set(timers_, deadline, [this, &call] { expire(call); });
  if (transfers_.may_hold(call) && transfers_.hold(call)) return;
  if (admit(call)) call.model->start(call);
}

bool Core::admit(Call& call) {
  if (call.request.trace) call.request.trace->on_start(call);
  try {
    call.rows = call.model->signature().admit(call.request, call.model->name());
  } catch (const Error& error) {
    refuse(call, error.status());
    return false;
  }
  return !call.model->is_cached_ || !answer_from_cache(call);
}

void Core::refuse(Call& call, Status status) {
  // The requests after a refused START must not continue an earlier sequence with the same id.
  const Context& context = *call.request.context;
  if (context.sequence_start) call.model->abandon(context.sequence_id);
  respond(call, {.status = std::move(status)});
}

bool Core::answer_from_cache(Call& call) {
  // A model that is warming up, or has been replaced, must neither read the cache nor fill it.
  if (!cache_ || registry_.find(call.model->name(), call.model->version()) != call.model) {
    return false;
  }
  std::optional<Response> hit = cache_->find(call);
  if (!hit) return false;
  call.is_cache_hit_ = true;
  respond(call, std::move(*hit));
  return true;
}

void Core::publish(const std::string& name, std::vector<std::shared_ptr<Model>> versions) {
  if (cache_) cache_->forget(name);
  registry_.publish(name, std::move(versions));
}

void Core::cancel(CallId id) {
  const auto found = calls_.find(id);
  if (found == calls_.end() || found->second.caller_ == nullptr) return;
  Call& call = found->second;
  call.caller_ = nullptr;
  call.deadline_.clear();
  if (call.request.host_copies) call.request.host_copies->stop_writing();
  if (call.is_with_model()) call.model->cancel(call);
}

void Core::expire(Call& call) {
  Caller& caller = *call.caller_;
  cancel(call.id);
  const std::string why =
      text("the deadline passed before model '", call.model->name(), "' answered");
  caller.on_response(call.tag_, {.status = {Code::deadline_exceeded, why}});
}

void Core::set_paused(CallId id, bool is_paused) {
  const auto found = calls_.find(id);
  if (found == calls_.end() || found->second.is_finished_) return;
  Call& call = found->second;
  if (std::exchange(call.is_paused, is_paused) != is_paused && call.is_with_model()) {
    call.model->update_flow_control(call);
  }
}

const Call* Core::find(CallId id) const {
  const auto found = calls_.find(id);
  return found == calls_.end() ? nullptr : &found->second;
}

bool Core::is_stuck(CallId id, DeadlockSearch& search) const {
  const Call* call = find(id);
  return call != nullptr && call->is_with_model() && call->caller_ != nullptr &&
         call->model->is_stuck(*call, search);
}

void Core::respond(Call& call, Response&& response) {
  invariant(!call.is_finished_);
  if (!response.status.ok()) response.outputs.clear();
  if (transfers_.may_hold(call) && transfers_.hold(call, response)) return;
  record(call, response);
  responses_.emplace_back(&call, std::move(response));
}

void Core::record(Call& call, Response& response) {
  Model& model = *call.model;
  if (call.first_failure_ == Code::ok) call.first_failure_ = response.status.code;
  response.rows = call.rows;
  if (model.is_cached_ && cache_) {
    cache_->finish(call, response,
                   call.caller_ != nullptr && !response.is_empty && !response.is_from_shared_batch);
  }
  for (Tensor& output : response.outputs) {
    const auto problem = model.signature().present(output, model.name());
    if (problem && model.warned_outputs_.insert(output.name).second) {
      warn_(text("model '", model.name(), "': output '", output.name, "' ", *problem));
    }
  }
  model.statistics().add_response(response, model.signature().is_decoupled, call.progress_, now_);
  if (call.request.trace) call.request.trace->on_response(call, response, now_);
  if (response.is_final) end(call, response);
}

void Core::end(Call& call, const Response& last) {
  call.is_finished_ = true;
  call.deadline_.clear();
  --call.model->open_calls_;
  if (!call.is_cache_hit_) {
    call.model->statistics().add_request(call.first_failure_, call.weight(), last.timing,
                                         call.arrived, now_);
  }
  call.request.inputs.clear();
  call.request.reservation.resize(0);
}

void Core::wake(Model& model) {
  if (!std::exchange(model.is_dispatch_due_, true))
    dispatch_queue_.push_back(model.shared_from_this());
}

void Core::run_until_idle() {
  while (deliver_one() || timers_.fire_one(now_) || dispatch_one() ||
         (!drain_watches_.empty() && report_one_drained())) {
  }
}

bool Core::deliver_one() {
  if (responses_.empty()) return false;
  auto [call, response] = std::move(responses_.front());
  responses_.pop_front();
  if (!retries_.is_idle() && retries_.hold(*call, response)) return true;
  const bool is_final = response.is_final;
  if (Caller* caller = is_final ? std::exchange(call->caller_, nullptr) : call->caller_) {
    caller->on_response(call->tag_, std::move(response));
  }
  if (is_final) {
    calls_.erase(call->id);
  } else if (call->is_with_model() && call->responses_in_transit_ == 0) {
    call->model->update_flow_control(*call);
  }
  return true;
}

bool Core::dispatch_one() {
  if (dispatch_queue_.empty()) return false;
  const std::shared_ptr<Model> model = std::move(dispatch_queue_.front());
  dispatch_queue_.pop_front();
  model->is_dispatch_due_ = false;
  if (model->model_quota_->must_pause_model()) {
    model->resume_timer_.set(timers_, now_ + pause_check_period,
                             [this, &held = *model] { wake(held); });
  } else {
    model->dispatch();
  }
  return true;
}

bool Core::report_one_drained() {
  const auto drained = std::ranges::find_if(drain_watches_, [](const DrainWatch& watch) {
    return (!watch.counts_calls || watch.model->open_calls() == 0) && !watch.model->has_backlog();
  });
  if (drained == drain_watches_.end()) return false;
  const DrainWatch watch = std::move(*drained);
  drain_watches_.erase(drained);
  watch.callback();
  return true;
}

}  // namespace pyruntime
