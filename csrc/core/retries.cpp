#include "core/retries.h"

#include "base/text.h"
#include "core/completion_tracker.h"
#include "core/core.h"

namespace pyruntime {
namespace {

constexpr Duration warning_interval = std::chrono::seconds(30);

std::shared_ptr<Packet> shared_packet(const std::shared_ptr<Packet>& packet) {
  return packet ? std::make_shared<Packet>(packet->share()) : nullptr;
}

}  // namespace

void Retries::on_submit(const Call& call) {
  const Request& request = call.request;
  saved_[call.id] = {.parts = {.context = request.context,
                               .tensors = share_all(request.inputs),
                               .outputs = request.outputs},
                     .packet = shared_packet(request.packet)};
}

bool Retries::hold(Call& call, Response& response) {
  const Model* model = call.model.get();
  const auto saved = saved_.find(call.id);
  const bool is_held = saved != saved_.end() && response.is_final &&
                       should_retry(call, saved->second, response.status);
  // A call that has streamed a response is not retried either, or its caller would get that twice.
  if (!is_held && saved != saved_.end()) saved_.erase(saved);
  if (!response.is_final || (!is_held && !queues_.contains(model))) return false;

  RetryQueue& queue = queues_[model];
  if (queue.suspect == call.id) queue.suspect = 0;
  if (!is_held) {
    try_next(queue);  // the model has just finished a call, so it can take another
    return false;
  }
  warn(call, response.status);
  ++call.model->open_calls_;  // so that the model is not unloaded meanwhile
  queue.waiting.insert(call.id);
  call.deadline_.set(core_.timers(), call.request.deadline, [this, &call] { core_.expire(call); });
  if (!queue.timer.is_set()) try_after_pause(model);
  return true;
}

bool Retries::should_retry(const Call& call, SavedRequest& saved, Status& status) {
  if (status.is_worker_lost && ++saved.worker_deaths == max_worker_deaths) {
    status.is_worker_lost = false;  // or the graphs around it would try again
    status.message += text(" (it was tried ", max_worker_deaths, " times)");
  }
  if (call.caller_ == nullptr || (status.code != Code::unavailable && !status.is_worker_lost)) {
    return false;
  }
  CompletionTracker& tracker = *saved.parts.context->tracker;
  if (!tracker.is_awaited()) return false;
  // The calling graph counts too: a remote step, for one, is replaced only with its graph.
  const Call* parent = core_.find(call.request.parent);
  if (!call.model->is_retired() && !(parent && parent->model->is_retired())) return true;
  tracker.mark_incomplete();  // only a new request can reach the model's replacement
  return false;
}

void Retries::try_after_pause(const Model* model) {
  queues_.at(model).timer.set(core_.timers(), core_.now() + pause, [this, model] {
    RetryQueue& queue = queues_.at(model);
    while (try_next(queue)) {
    }
    if (!queue.waiting.empty() || queue.suspect != 0) return try_after_pause(model);
    queues_.erase(model);
  });
}

// Restarts the oldest waiting call. Returns whether the next one may be tried too.
bool Retries::try_next(RetryQueue& queue) {
  if (queue.waiting.empty()) return false;
  Call& call = core_.calls_.at(*queue.waiting.begin());
  const SavedRequest& saved = saved_.at(call.id);
  if (saved.worker_deaths != 0 && queue.suspect != 0) return false;
  queue.waiting.erase(queue.waiting.begin());
  --call.model->open_calls_;
  if (call.caller_ == nullptr) {
    saved_.erase(call.id);
    core_.calls_.erase(call.id);
    return true;
  }
  if (saved.worker_deaths != 0) queue.suspect = call.id;
  call.request.context = saved.parts.context;
  call.request.inputs = share_all(saved.parts.tensors);
  call.request.outputs = saved.parts.outputs;
  call.request.packet = shared_packet(saved.packet);
  call.request.trace = nullptr;  // a trace records only one start for each call
  call.is_finished_ = false;
  call.first_failure_ = Code::ok;
  core_.start(call, call.request.deadline);
  return !call.is_finished_;
}

void Retries::warn(const Call& call, const Status& status) {
  if (core_.now() < next_warning_) return;
  next_warning_ = core_.now() + warning_interval;
  core_.warn_(text(saved_.at(call.id).parts.context->tracker->subject(), " wait for '",
                   call.model->name(), "', and will be tried again: ", status.message));
}

}  // namespace pyruntime
