#include "scheduler/queue_scheduler.h"

#include <algorithm>

#include "base/text.h"
#include "scheduler/dynamic_batcher.h"
#include "scheduler/load_shedding.h"

namespace pyruntime {
namespace {

// A limit on the queue's size has to count every call that is not running, and only a worker
// knows whether it has claimed a batch that was offered ahead.
bool limits_queue(const SchedulerOptions& options) {
  return options.default_policy.max_size != 0 ||
         std::ranges::any_of(options.policies, [](auto& at) { return at.second.max_size != 0; });
}

std::uint64_t timeout_us(const QueuePolicy& policy, const Context& context) {
  if (!policy.allows_override || context.timeout_us == 0) return policy.timeout_us;
  return std::min(policy.timeout_us, context.timeout_us);
}

}  // namespace

QueueScheduler::QueueScheduler(Core& core, std::string name, std::int64_t version,
                               Signature signature, SchedulerOptions options)
    : Scheduler(core, std::move(name), version, std::move(signature)),
      options_(std::move(options)),
      offers_ahead_(!limits_queue(options_)) {}

void QueueScheduler::enqueue(QueueEntry& entry) {
  Call& call = *entry.call;
  const Context& context = *call.request.context;
  entry.place = {.level = options_.level_for(context.priority), .turn = call.id};
  const QueuePolicy& policy = options_.policy_at(entry.place.level);
  if (!has_room(entry)) {
    return fail(
        entry, Code::unavailable,
        text("Exceeds maximum queue size of ", policy.max_size, " for model '", name(), "'"));
  }

  if (const std::uint64_t wait = timeout_us(policy, context); wait != 0) {
    entry.timeout.set(core().timers(), after(call.arrived, microseconds(wait)),
                      [this, &entry] { time_out(entry); });
  }
  for (Instance& instance : instances_) {
    const bool overtakes =
        instance.batches.size() > 1 && entry.place < instance.batches.back().last_place;
    if (overtakes) recall(instance, 1);
  }
  add_to_queue(entry);
  core().wake(*this);
}

// Calls that are set aside count only against a call that would join them, so that a client that
// does not read neither passes the limit nor uses up others' room.
bool QueueScheduler::has_room(const QueueEntry& entry) {
  const std::uint64_t level = entry.place.level;
  const std::size_t most = options_.policy_at(level).max_size;
  const auto fits = [&] {
    const std::size_t aside = ThrottledCalls::must_wait(*entry.call) ? throttled_.size() : 0;
    return queue_.size_at(level) + aside < most;
  };
  if (most == 0 || fits()) return true;
  dispatch();  // calls of this same wake-up may not need to wait at all
  return fits();
}

void QueueScheduler::add_to_queue(QueueEntry& entry) {
  queue_.insert(entry.place, *entry.call);
  if (options_.preserves_order) in_order_.insert(entry.call->id);
}

void QueueScheduler::cancel(Call& call) {
  QueueEntry& entry = entries_.at(call.id);
  if (withdraw(entry)) return fail(entry, Code::cancelled, "the request was cancelled");
  if (entry.instance != nullptr) entry.instance->worker->cancel(call.id);
}

void QueueScheduler::time_out(QueueEntry& entry) {
  if (!withdraw(entry)) return;
  if (!options_.policy_at(entry.place.level).delays) {
    return fail(entry, Code::unavailable,
                text("Request timeout expired in the queue of model '", name(), "'"));
  }
  entry.place.is_delayed = true;
  add_to_queue(entry);
}

// Takes a call out of line, unless it has started.
bool QueueScheduler::withdraw(QueueEntry& entry) {
  if (entry.instance != nullptr) recall(*entry.instance);
  core().wake(*this);
  return queue_.erase(entry.place) || throttled_.erase(*entry.call);
}

void QueueScheduler::dispatch() {
  batch_delay_.clear();
  rebalance();
  break_deadlock();
  throttled_.release([this](Call& call) { add_to_queue(entries_.at(call.id)); });
  offer_batches();
  if (!signature().is_decoupled) return;
  for (Instance& instance : instances_) unblock_senders(instance, queue_);
}

void QueueScheduler::offer_batches() {
  while (!queue_.empty()) {
    Instance* instance = next_instance();
    if (instance == nullptr) return;
    const BatchPlan plan = plan_batch(queue_, signature(), options_, core().now());
    batch_delay_.set(core().timers(), plan.retry, [this] { core().wake(*this); });
    if (plan.calls == 0 || !(plan.is_full || instance->batches.empty())) return;
    if (set_aside_throttled(plan.calls)) continue;
    if (!drop_late_head(*instance, plan.calls)) offer_head(*instance, plan.calls);
  }
}

// Of the first `count` calls. Says whether there were any.
bool QueueScheduler::set_aside_throttled(std::size_t count) {
  const std::size_t before = queue_.size();
  for (auto next = queue_.begin(); count != 0; --count) {
    const auto [place, call] = *next++;
    if (!ThrottledCalls::must_wait(*call)) continue;
    queue_.erase(place);
    in_order_.erase(call->id);
    throttled_.add(*call);
  }
  if (queue_.size() == before) return false;
  release_held();
  return true;
}

bool QueueScheduler::drop_late_head(const Instance& instance, std::size_t calls_per_batch) {
  const Call& head = *queue_.begin()->second;
  // One that found the instance idle always runs. A stream is of use long before it ends.
  if (head.request.due == never || head.arrived >= instance.busy_since ||
      signature().is_decoupled ||
      !is_head_too_late(queue_, {batch_times_, calls_per_batch, instances_.size()}, core().now())) {
    return false;
  }
  std::string why = text("model '", name(), "' is too busy to answer before the deadline");
  deliver(entries_.at(queue_.pop().id),
          {.status = {Code::deadline_exceeded, std::move(why)}, .is_too_late = true});
  release_held();
  return true;
}

// No batch waits behind another while an instance is idle.
void QueueScheduler::rebalance() {
  if (std::ranges::none_of(instances_, [](auto& one) { return one.batches.empty(); })) return;
  for (Instance& instance : instances_) recall(instance, 1);
}

// The least busy of the instances that are idle, or may be offered a batch ahead.
Scheduler::Instance* QueueScheduler::next_instance() {
  Instance* best = nullptr;
  for (Instance& instance : instances_) {
    const std::size_t batches = instance.batches.size();
    if (batches != 0 && !(offers_ahead_ && takes_batch(instance))) continue;
    if (best == nullptr || std::pair(batches, instance.open_calls) <
                               std::pair(best->batches.size(), best->open_calls)) {
      best = &instance;
    }
  }
  return best;
}

void QueueScheduler::offer_head(Instance& instance, std::size_t count) {
  batch_.clear();
  while (batch_.size() < count) batch_.push_back(&queue_.pop());
  offer(instance, batch_);
}

void QueueScheduler::refuse(QueueEntry& entry, Code code, std::string message) {
  invariant(queue_.erase(entry.place) || throttled_.erase(*entry.call));
  fail(entry, code, std::move(message));
}

// The scheduler's own refusals do not wait their turn.
void QueueScheduler::fail(QueueEntry& entry, Code code, std::string message) {
  for (Response& response : std::exchange(entry.held, {})) deliver(entry, std::move(response));
  in_order_.erase(entry.call->id);
  Scheduler::fail(entry, code, std::move(message));
  release_held();
}

void QueueScheduler::answer(QueueEntry& entry, Response response) {
  if (!options_.preserves_order) return respond(entry, std::move(response));
  if (entry.call->request.blocks_worker) {  // an earlier call may be the one that waits for it
    deliver(entry, std::move(response));
    return release_held();
  }
  entry.held.push_back(std::move(response));
  // Blocking this sender could block the earlier call that it waits for.
  if (&entry != &entries_.begin()->second) update_flow_control(*entry.call);
  release_held();
}

void QueueScheduler::deliver(QueueEntry& entry, Response&& response) {
  if (response.is_final) in_order_.erase(entry.call->id);
  respond(entry, std::move(response));
}

// No answer waits for a call that is set aside.
void QueueScheduler::release_held() {
  while (!in_order_.empty()) {
    QueueEntry& oldest = entries_.at(*in_order_.begin());
    const bool has_ended = !oldest.held.empty() && oldest.held.back().is_final;
    for (Response& response : std::exchange(oldest.held, {})) deliver(oldest, std::move(response));
    if (!has_ended) return;
  }
}

}  // namespace pyruntime
