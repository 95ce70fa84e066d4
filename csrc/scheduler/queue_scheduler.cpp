#include "scheduler/queue_scheduler.h"

#include "base/text.h"

namespace pyruntime {
namespace {

// A limit on the queue's size has to count every call that is not running, and only a worker
// knows whether it has claimed a batch that was offered ahead.
bool limits_queue(const SchedulerOptions& options) {
  return options.default_policy.max_size != 0 ||
         std::ranges::any_of(options.policies, [](auto& at) { return at.second.max_size != 0; });
}

}  // namespace

QueueScheduler::QueueScheduler(Core& core, std::string name, std::int64_t version,
                               Signature signature, SchedulerOptions options)
    : Scheduler(core, std::move(name), version, std::move(signature), options.preserves_order),
      options_(std::move(options)),
      offers_ahead_(!limits_queue(options_)) {}

void QueueScheduler::enqueue(QueueEntry& entry) {
  Call& call = *entry.call;
  const Context& context = *call.request.context;
  entry.position = {.level = options_.level_for(context.priority), .order = call.id};
  const QueuePolicy& policy = options_.policy_at(entry.position.level);
  if (!has_room(entry)) {
    return fail(
        entry, Code::unavailable,
        text("Exceeds maximum queue size of ", policy.max_size, " for model '", name(), "'"));
  }

  std::uint64_t wait = policy.timeout_us;
  if (policy.allows_override && context.timeout_us != 0) wait = std::min(wait, context.timeout_us);
  if (wait != 0) {
    entry.timeout.set(core().timers(), after(call.arrived, microseconds(wait)),
                      [this, &entry] { time_out(entry); });
  }
  for (Instance& instance : instances_) {
    const bool overtakes =
        instance.batches.size() > 1 && entry.position < instance.batches.back().last_position;
    if (overtakes) recall(instance, 1);
  }
  add_to_queue(entry);
  core().wake(*this);
}

// Throttled calls count against the limit only for a call that is throttled too. So a client that
// does not read its responses can neither exceed the limit nor fill the queue for others.
bool QueueScheduler::has_room(const QueueEntry& entry) {
  const std::uint64_t level = entry.position.level;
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
  queue_.insert(entry.position, *entry.call);
  add_to_ordering(*entry.call);
}

void QueueScheduler::cancel(Call& call) {
  QueueEntry& entry = entries_.at(call.id);
  if (withdraw(entry)) return fail(entry, Code::cancelled, "the request was cancelled");
  if (entry.instance != nullptr) entry.instance->worker->cancel(call.id);
}

void QueueScheduler::time_out(QueueEntry& entry) {
  if (!withdraw(entry)) return;
  if (!options_.policy_at(entry.position.level).delays) {
    return fail(entry, Code::unavailable,
                text("Request timeout expired in the queue of model '", name(), "'"));
  }
  entry.position.is_delayed = true;
  add_to_queue(entry);
}

// Takes a call out of the queue. Returns false if it has started.
bool QueueScheduler::withdraw(QueueEntry& entry) {
  if (entry.instance != nullptr) recall(*entry.instance);
  core().wake(*this);
  return queue_.erase(entry.position) || throttled_.erase(*entry.call);
}

void QueueScheduler::dispatch() {
  batch_delay_.clear();
  // No batch waits behind another while an instance is idle.
  const auto is_idle = [](const Instance& one) { return one.batches.empty(); };
  if (std::ranges::any_of(instances_, is_idle)) {
    for (Instance& instance : instances_) recall(instance, 1);
  }
  break_deadlock();
  throttled_.release([this](Call& call) { add_to_queue(entries_.at(call.id)); });
  offer_batches();
  if (on_backlog_ && !queue_.empty() && std::ranges::none_of(instances_, is_idle)) {
    std::exchange(on_backlog_, nullptr)();
  }
  if (!signature().is_decoupled) return;
  for (Instance& instance : instances_) unblock_senders(instance, queue_);
}

void QueueScheduler::offer_batches() {
  while (!queue_.empty()) {
    Instance* instance = next_instance();
    if (instance == nullptr) return;
    const auto idle =
        std::ranges::count_if(instances_, [](auto& one) { return one.batches.empty(); });
    const BatchPlan plan =
        planner_.plan(queue_, static_cast<std::size_t>(idle), core().now(), batch_);
    batch_delay_.set(core().timers(), plan.retry, [this] { core().wake(*this); });
    if (plan.calls == 0 || !(plan.is_full || instance->batches.empty())) return;
    if (set_aside_throttled() || drop_late_head(*instance, plan.calls)) continue;
    for (const Call* call : batch_) {
      const auto& [first, head] = *queue_.begin();
      invariant(queue_.erase(call == head ? first : entries_.at(call->id).position));
    }
    planner_.on_offered();
    offer(*instance, batch_, planner_.size());
  }
}

// Moves the planned batch's throttled calls aside. Returns whether there were any.
bool QueueScheduler::set_aside_throttled() {
  const std::size_t before = queue_.size();
  for (Call* call : batch_) {
    if (!ThrottledCalls::must_wait(*call)) continue;
    queue_.erase(entries_.at(call->id).position);
    remove_from_ordering(*call);
    throttled_.add(*call);
  }
  return queue_.size() != before;
}

// The least busy of the instances that are idle, or may be offered a batch ahead.
Scheduler::Instance* QueueScheduler::next_instance() {
  Instance* best = nullptr;
  for (Instance& instance : instances_) {
    const std::size_t batches = instance.batches.size();
    if (batches != 0 && !(offers_ahead_ && can_take_batch(instance))) continue;
    if (best == nullptr || std::pair(batches, instance.open_calls) <
                               std::pair(best->batches.size(), best->open_calls)) {
      best = &instance;
    }
  }
  return best;
}

void QueueScheduler::refuse(QueueEntry& entry, Code code, std::string message) {
  invariant(queue_.erase(entry.position) || throttled_.erase(*entry.call));
  fail(entry, code, std::move(message));
}

}  // namespace pyruntime
