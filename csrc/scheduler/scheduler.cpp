#include "scheduler/scheduler.h"

#include "base/text.h"

namespace pyruntime {
namespace {

// Enough work to keep a worker busy while the server wakes and sends more.
constexpr Duration work_ahead = std::chrono::microseconds(200);
// A worker that has spent this long on one batch is offered no more: it may be stuck.
constexpr Duration stall_threshold = std::chrono::milliseconds(5);

}  // namespace

void Scheduler::add_worker(Worker& worker) {
  on_instance_added(instances_.emplace_back(Instance{&worker}));
  unavailable_.reset();
  core().wake(*this);
}

void Scheduler::start(Call& call) {
  QueueEntry& entry = entries_[call.id];
  entry.call = &call;
  if (unavailable_) return fail(entry, Code::unavailable, *unavailable_);
  enqueue(entry);
}

void Scheduler::update_flow_control(Call& call) {
  QueueEntry& entry = entries_.at(call.id);
  if (is_in_oldest_batch(entry)) entry.instance->last_streamed = core().now();
  if (call.is_paused) return core().wake(*this);  // to `unblock_senders`, if others wait
  if (entry.instance == nullptr || entry.uncredited < stream_credit / 2) return;
  entry.instance->worker->credit(call.id, std::exchange(entry.uncredited, 0));
}

Instant Scheduler::silent_since(const Worker& worker) {
  const Instance& instance = *instance_of(worker);
  if (instance.batches.empty()) return never;
  if (!signature().is_decoupled) return instance.busy_since;
  for (const CallId call : instance.batches.front().calls) {
    const QueueEntry* entry = entry_at(instance, call);
    if (entry != nullptr && entry->call->is_paused) return never;
  }
  return std::max(instance.busy_since, instance.last_streamed);
}

Duration Scheduler::time_abandoned(const Worker& worker, Instant now) {
  Instance& instance = *instance_of(worker);
  if (!is_abandoned(instance)) {
    instance.abandoned_since = never;
    return {};
  }
  // If it has begun or ended a batch since the last look, somebody may have waited in between.
  if (instance.abandoned_since == never || instance.abandoned_since < instance.busy_since) {
    instance.abandoned_since = now;
  }
  return now - instance.abandoned_since;
}

bool Scheduler::is_abandoned(const Instance& instance) const {
  // Without a batch it may still have open streams, but idle sequences would lose their state.
  if (instance.batches.empty() && (instance.open_calls == 0 || is_stateful())) return false;
  return std::ranges::none_of(entries_, [&](const auto& entry) {
    return Core::is_awaited(*entry.second.call) && would_fail_with(entry.second, instance);
  });
}

bool Scheduler::would_fail_with(const QueueEntry& entry, const Instance& instance) const {
  if (needs_state_of(entry, instance)) return true;
  if (entry.instance != &instance) return false;
  // A batch that was offered ahead has not been claimed, and would go to another worker.
  return is_in_oldest_batch(entry) ||
         std::ranges::none_of(instance.batches, [&](const Batch& batch) {
           return std::ranges::count(batch.calls, entry.call->id) != 0;
         });
}

bool Scheduler::is_in_oldest_batch(const QueueEntry& entry) {
  return entry.instance != nullptr && !entry.instance->batches.empty() &&
         std::ranges::count(entry.instance->batches.front().calls, entry.call->id) != 0;
}

void Scheduler::assign(QueueEntry& entry, Instance* instance) {
  if (entry.instance != nullptr) --entry.instance->open_calls;
  if (instance != nullptr) ++instance->open_calls;
  entry.instance = instance;
}

bool Scheduler::can_take_batch(const Instance& instance) const {
  const std::size_t batches = instance.batches.size();
  return batches == 0 || (typical_batch_time_ && batches < max_batches_per_worker &&
                          *typical_batch_time_ * batches < work_ahead && instance.awaited.empty() &&
                          core().now() - instance.busy_since < stall_threshold);
}

void Scheduler::offer(Instance& instance, std::span<Call* const> calls, const BatchSize& size) {
  if (instance.batches.empty()) instance.busy_since = core().now();
  Batch& batch = instance.batches.emplace_back(Batch{++last_batch_, {}});
  batch.size = size;
  batch.calls.reserve(calls.size());
  for (const Call* call : calls) {
    batch.calls.push_back(call->id);
    batch.rows += call->weight();
    if (is_filler(call->id)) continue;
    QueueEntry& entry = entries_.at(call->id);
    assign(entry, &instance);
    batch.last_position = std::max(batch.last_position, entry.position);
  }
  instance.worker->offer(batch.id, calls);
}

void Scheduler::recall(Instance& instance, std::size_t keep) {
  while (instance.batches.size() > keep && instance.worker->revoke(instance.batches.back().id)) {
    for (const CallId call : instance.batches.back().calls) {
      const auto found = entries_.find(call);
      // Only a corrupt worker answers a call that it has not claimed.
      if (found == entries_.end() || found->second.instance == nullptr) continue;
      if (!found->second.is_rescheduled) assign(found->second, nullptr);
      restore(found->second);
    }
    instance.batches.pop_back();
  }
}

bool Scheduler::answers_oldest_batch(const Instance& instance, const BatchResult& result) {
  if (instance.batches.empty() || instance.batches.front().id != result.batch) return false;
  const std::vector<CallId>& calls = instance.batches.front().calls;
  if (calls.size() != result.responses.size()) return false;
  auto rescheduled = result.rescheduled.begin();
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (is_filler(calls[i])) continue;
    if (!result.responses[i]) {
      if (rescheduled == result.rescheduled.end() || *rescheduled != calls[i]) continue;
      if (!reschedules()) return false;
      ++rescheduled;
    }
    if (entry_at(instance, calls[i]) == nullptr) return false;
  }
  return rescheduled == result.rescheduled.end();
}

void Scheduler::on_result(Worker& worker, BatchResult result) {
  Instance& instance = *instance_of(worker);
  if (!answers_oldest_batch(instance, result))
    throw Error(Code::internal, "its result matches no batch");
  const Batch batch = std::move(instance.batches.front());
  instance.batches.pop_front();
  instance.busy_since = core().now();
  instance.awaited.clear();

  const Timing& timing = result.timing;
  const Duration took = timing.compute_input + timing.compute_infer + timing.compute_output;
  typical_batch_time_ = typical_batch_time_ ? (*typical_batch_time_ * 3 + took) / 4 : took;
  batch_times_.add(took);
  // The time of a batch that failed, or whose answers come later, is not what its work costs.
  const auto succeeded = [](const auto& response) { return response && response->status.ok(); };
  if (batch.size.rows != 0 && std::ranges::all_of(result.responses, succeeded)) {
    costs_.add(batch.size, took);
  }

  bool all_failed = true;
  for (std::size_t i = 0; i < batch.calls.size(); ++i) {
    if (is_filler(batch.calls[i])) continue;
    std::optional<Response>& response = result.responses[i];
    all_failed = all_failed && response && !response->status.ok();
    if (!response) continue;
    response->timing = timing;
    response->is_final = true;
    response->is_empty = false;
    take_response(entries_.at(batch.calls[i]), result.started, std::move(*response));
  }
  if (!all_failed) statistics().add_execution(batch.rows, timing);
  on_batch_end(batch, result.rescheduled);
  core().wake(*this);
}

void Scheduler::on_response(Worker& worker, CallId call, Instant started, Response response) {
  if (is_filler(call)) return worker.credit(call, stream_cost(response));
  QueueEntry* entry = entry_at(*instance_of(worker), call);
  const bool needs_decoupled = !response.is_final || response.is_empty;
  if (entry == nullptr || (needs_decoupled && !signature().is_decoupled)) {
    throw Error(Code::internal, "its response matches no request");
  }
  take_response(*entry, started, std::move(response));
}

Scheduler::QueueEntry* Scheduler::entry_at(const Instance& instance, CallId call) {
  const auto found = entries_.find(call);
  return found != entries_.end() && found->second.instance == &instance ? &found->second : nullptr;
}

void Scheduler::on_worker_lost(Worker& worker, const std::string& cause) {
  const auto instance = instance_of(worker);
  recall(*instance);
  on_instance_lost(*instance, cause);
  // A claimed call may have had its inputs overwritten, so it cannot run again.
  std::vector<CallId> claimed;
  for (const auto& [call, entry] : entries_) {
    if (entry.instance == &*instance) claimed.push_back(call);
  }
  for (const CallId call : claimed) {
    fail(entries_.at(call), Code::internal,
         text("a worker of model '", name(), "' ", cause, " while it ran this request"));
  }
  instances_.erase(instance);
  core().wake(*this);
}

void Scheduler::give_up(const std::string& reason) {
  if (!instances_.empty()) return;
  const std::string why = text("model '", name(), "' is unavailable: ", reason);
  unavailable_ = why;
  // With no instance, every call is waiting.
  while (!entries_.empty()) refuse(entries_.begin()->second, Code::unavailable, why);
}

std::list<Scheduler::Instance>::iterator Scheduler::instance_of(const Worker& worker) {
  const auto found = std::ranges::find(instances_, &worker, &Instance::worker);
  invariant(found != instances_.end());
  return found;
}

void Scheduler::fail(QueueEntry& entry, Code code, std::string message) {
  Status status{code, std::move(message)};
  status.is_worker_lost = entry.instance != nullptr && code == Code::internal;
  assign(entry, nullptr);
  respond_out_of_order(entry, {.status = std::move(status)});
}

void Scheduler::take_response(QueueEntry& entry, Instant started, Response&& response) {
  response.timing.queue = std::max(started - entry.call->arrived, Duration{});
  if (response.is_final) {
    assign(entry, nullptr);
  } else {
    entry.uncredited += stream_cost(response);
  }
  answer(entry, std::move(response));
}

void Scheduler::respond(QueueEntry& entry, Response&& response) {
  Call& call = *entry.call;
  if (response.is_final) entries_.erase(call.id);
  core().respond(call, std::move(response));
}

// A model's `preserve_ordering`: each response is held until all earlier calls have had their last.
// In a sequence model only the earlier calls of the same sequence count. Only the responses wait.
// The calls themselves still overlap, on several instances or as streams.

SequenceId Scheduler::ordering_group(const Call& call) const {
  return is_stateful() ? call.request.context->sequence_id : SequenceId{};
}

void Scheduler::add_to_ordering(const Call& call) {
  if (preserves_order_) unanswered_.emplace(ordering_group(call), call.id);
}

void Scheduler::remove_from_ordering(const Call& call) {
  if (!preserves_order_) return;
  const SequenceId group = ordering_group(call);
  unanswered_.erase({group, call.id});
  release_held(group);
}

void Scheduler::respond_in_order(QueueEntry& entry, Response&& response) {
  if (!preserves_order_) return respond(entry, std::move(response));
  Call& call = *entry.call;
  // An earlier call may need the very worker that waits for this response.
  if (call.request.blocks_worker) return respond_out_of_order(entry, std::move(response));
  const SequenceId group = ordering_group(call);
  entry.held.push_back(std::move(response));
  // A held stream gets credit, because blocking its sender could block the earlier call too.
  if (unanswered_.lower_bound({group, 0})->second != call.id) update_flow_control(call);
  release_held(group);
}

void Scheduler::respond_out_of_order(QueueEntry& entry, Response&& response) {
  const Call& call = *entry.call;  // which outlives the entry
  const bool is_final = response.is_final;
  for (Response& earlier : std::exchange(entry.held, {})) respond(entry, std::move(earlier));
  respond(entry, std::move(response));
  if (is_final) remove_from_ordering(call);
}

void Scheduler::release_held(const SequenceId& group) {
  auto next = unanswered_.lower_bound({group, 0});
  for (; next != unanswered_.end() && next->first == group; next = unanswered_.erase(next)) {
    QueueEntry& oldest = entries_.at(next->second);
    const bool has_ended = !oldest.held.empty() && oldest.held.back().is_final;
    for (Response& response : std::exchange(oldest.held, {})) respond(oldest, std::move(response));
    if (!has_ended) return;
  }
}

}  // namespace pyruntime
