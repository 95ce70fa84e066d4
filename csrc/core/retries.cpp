#include "core/retries.h"

#include "base/text.h"
#include "core/completion_tracker.h"
#include "core/core.h"

namespace pyruntime {
namespace {

constexpr Duration between_warnings = std::chrono::seconds(30);

Tensors shared_tensors(const Tensors& tensors) {
  Tensors shared;
  shared.reserve(tensors.size());
  for (const Tensor& tensor : tensors) shared.push_back(tensor.share());
  return shared;
}

std::shared_ptr<Packet> shared_packet(const std::shared_ptr<Packet>& packet) {
  return packet ? std::make_shared<Packet>(packet->share()) : nullptr;
}

}  // namespace

void Retries::on_submit(const Call& call) {
  const Request& request = call.request;
  originals_[call.id] = {.parts = {.context = request.context,
                                   .tensors = shared_tensors(request.inputs),
                                   .outputs = request.outputs},
                         .packet = shared_packet(request.packet)};
}

bool Retries::hold(Call& call, Response& response) {
  const Model* model = call.model.get();
  const auto original = originals_.find(call.id);
  const bool is_held = original != originals_.end() && response.is_final &&
                       is_worth_another_try(call, original->second, response.status);
  // That goes for part of a stream too, which its caller must not get twice.
  if (!is_held && original != originals_.end()) originals_.erase(original);
  if (!response.is_final || (!is_held && !lines_.contains(model))) return false;

  Line& line = lines_[model];
  if (line.suspect == call.id) line.suspect = 0;
  if (!is_held) {
    try_next(line);  // in the place that this call has left
    return false;
  }
  warn(call, response.status);
  ++call.model->open_calls_;  // so that the model is not unloaded meanwhile
  line.waiting.insert(call.id);
  call.deadline_.set(core_.timers(), call.request.deadline, [this, &call] { core_.expire(call); });
  if (!line.timer.is_set()) {
    line.timer.set(core_.timers(), core_.now() + pause, [this, model] { on_pause_end(model); });
  }
  return true;
}

bool Retries::is_worth_another_try(const Call& call, Original& original, Status& status) {
  if (status.is_worker_lost && ++original.deaths == most_deaths) {
    status.is_worker_lost = false;  // or the graphs around it would try again
    status.message += text(" (it was tried ", most_deaths, " times)");
  }
  if (call.caller_ == nullptr || (status.code != Code::unavailable && !status.is_worker_lost)) {
    return false;
  }
  CompletionTracker& tracker = *original.parts.context->tracker;
  if (!tracker.is_awaited()) return false;
  if (!is_retired(call)) return true;
  tracker.mark_incomplete();  // only a new request finds what has taken its place
  return false;
}

// Its graph counts too: a remote step, for one, is replaced only with that.
bool Retries::is_retired(const Call& call) const {
  const Call* parent = core_.find(call.request.parent);
  return call.model->is_retired() || (parent != nullptr && parent->model->is_retired());
}

void Retries::on_pause_end(const Model* model) {
  Line& line = lines_.at(model);
  while (try_next(line)) {
  }
  if (line.waiting.empty() && line.suspect == 0) {
    lines_.erase(model);
  } else {
    line.timer.set(core_.timers(), core_.now() + pause, [this, model] { on_pause_end(model); });
  }
}

// Whether the one after it might go too.
bool Retries::try_next(Line& line) {
  if (line.waiting.empty()) return false;
  Call& call = core_.calls_.at(*line.waiting.begin());
  const Original& original = originals_.at(call.id);
  if (original.deaths != 0 && line.suspect != 0) return false;
  line.waiting.erase(line.waiting.begin());
  --call.model->open_calls_;
  if (call.caller_ == nullptr) {
    originals_.erase(call.id);
    core_.calls_.erase(call.id);
    return true;
  }
  if (original.deaths != 0) line.suspect = call.id;
  call.request.context = original.parts.context;
  call.request.inputs = shared_tensors(original.parts.tensors);
  call.request.outputs = original.parts.outputs;
  call.request.packet = shared_packet(original.packet);
  call.request.trace = nullptr;  // which has room for one start of each call
  call.is_finished_ = false;
  call.first_failure_ = Code::ok;
  core_.start(call, call.request.deadline);
  return !call.is_finished_;
}

void Retries::warn(const Call& call, const Status& status) {
  if (core_.now() < next_warning_) return;
  next_warning_ = core_.now() + between_warnings;
  core_.warn_(text(originals_.at(call.id).parts.context->tracker->subject(), " wait for '",
                   call.model->name(), "', and will be tried again: ", status.message));
}

}  // namespace pyruntime
