// Finds deadlocks between models that call one another. A call to a model whose instances all wait,
// directly or not, for that same call would hang for ever. The scheduler follows who waits for
// whom, and fails such a call.

#include "base/text.h"
#include "scheduler/scheduler.h"

namespace pyruntime {

void Scheduler::on_wait(Worker& worker, CallId call) {
  Instance& instance = *instance_of(worker);
  if (instance.batches.empty()) return;
  const std::shared_ptr<Model>& callee = core().find(call)->model;
  auto awaited = std::ranges::find(instance.awaited, callee,
                                   [](const AwaitedCalls& one) { return one.model.lock(); });
  if (awaited == instance.awaited.end()) awaited = instance.awaited.insert(awaited, {callee});
  if (awaited->calls.size() >= awaited->sweep_at) {
    std::erase_if(awaited->calls, [&](CallId old) { return core().find(old) == nullptr; });
    awaited->sweep_at = 2 * awaited->calls.size();
  }
  awaited->calls.push_back(call);
  recall(instance, 1);
  core().wake(*this);
}

bool Scheduler::is_stuck(const Call& call, DeadlockSearch& search) const {
  const QueueEntry& entry = entries_.at(call.id);
  if (waits_for_blocked_instances(entry, search)) return true;
  if (is_in_oldest_batch(entry)) return is_blocked(*entry.instance, search);
  // An `async def execute` outlasts its batch, and a blocked sender holds up all of them.
  return entry.instance != nullptr && has_stuck_sender(*entry.instance, search);
}

bool Scheduler::is_blocked(const Instance& instance, DeadlockSearch& search) const {
  if (has_stuck_sender(instance, search)) return true;
  const auto has_stuck_call = [&](const AwaitedCalls& awaited) {
    const std::shared_ptr<Model> callee = awaited.model.lock();
    return callee != nullptr && callee->may_be_stuck(search) &&
           std::ranges::any_of(awaited.calls,
                               [&](CallId call) { return core().is_stuck(call, search); });
  };
  return !instance.awaited.empty() && search.is_stuck(&instance.awaited, [&] {
    return std::ranges::any_of(instance.awaited, has_stuck_call);
  });
}

bool Scheduler::has_stuck_sender(const Instance& instance, DeadlockSearch& search) const {
  if (!search.counts_senders() || !signature().is_decoupled) return false;
  return search.is_stuck(&instance.batches, [&] {
    return std::ranges::any_of(entries_, [&](auto& item) {
      const QueueEntry& entry = item.second;
      return entry.instance == &instance && entry.uncredited >= stream_credit &&
             core().is_paused_forever(*entry.call, search);
    });
  });
}

bool Scheduler::may_be_stuck(DeadlockSearch& search) const {
  return std::ranges::any_of(instances_, [&](auto& one) { return is_blocked(one, search); });
}

bool Scheduler::are_all_blocked(DeadlockSearch& search) const {
  return !instances_.empty() && search.is_stuck(&instances_, [&] {
    return std::ranges::all_of(instances_, [&](auto& one) { return is_blocked(one, search); });
  });
}

// Fails the newest deadlocked call, and asks for another dispatch, which looks again.
void Scheduler::break_deadlock() {
  DeadlockSearch search;
  if (!may_be_stuck(search)) return;
  for (auto item = entries_.rbegin(); item != entries_.rend(); ++item) {
    QueueEntry& entry = item->second;
    const bool may_fail = entry.call->request.blocks_worker && !entry.is_rescheduled;
    if (!may_fail || !waits_for_blocked_instances(entry, search)) continue;
    core().wake(*this);
    return refuse(entry, Code::unavailable,
                  text("this call to model '", name(), "' would never end, because each of its ",
                       instances_.size(), " instances is waiting for a call like it",
                       is_stateful() ? ", or does not have its sequence" : ""));
  }
}

}  // namespace pyruntime
