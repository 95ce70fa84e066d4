// A model's call to a model whose instances all wait, in the end, for that same call would hang for
// ever. The scheduler finds such a call by following who waits for whom, and fails it.
#include <algorithm>

#include "core/text.h"
#include "schedule/scheduler.h"

namespace pyruntime {

void Scheduler::on_wait(Worker& worker, CallId call) {
  Instance& instance = *instance_of(worker);
  if (instance.jobs.empty()) return;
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

bool Scheduler::is_stuck(const Call& call, Visited& visited) const {
  const Ticket& ticket = tickets_.at(call.id);
  if (waits_in_vain(ticket, visited)) return true;
  if (is_in_oldest_job(ticket)) return is_blocked(*ticket.instance, visited);
  // An `async def execute` outlasts its job, and a blocked sender holds up all of them.
  return ticket.instance != nullptr && has_stuck_sender(*ticket.instance, visited);
}

bool Scheduler::is_blocked(const Instance& instance, Visited& visited) const {
  if (has_stuck_sender(instance, visited)) return true;
  const auto has_stuck_call = [&](const AwaitedCalls& awaited) {
    const std::shared_ptr<Model> callee = awaited.model.lock();
    return callee != nullptr && callee->may_be_stuck(visited) &&
           std::ranges::any_of(awaited.calls,
                               [&](CallId call) { return core().is_stuck(call, visited); });
  };
  return !instance.awaited.empty() && visited.is_stuck(&instance.awaited, [&] {
    return std::ranges::any_of(instance.awaited, has_stuck_call);
  });
}

bool Scheduler::has_stuck_sender(const Instance& instance, Visited& visited) const {
  if (!visited.counts_senders() || !signature().is_decoupled) return false;
  return visited.is_stuck(&instance.jobs, [&] {
    return std::ranges::any_of(tickets_, [&](auto& entry) {
      const Ticket& ticket = entry.second;
      return ticket.instance == &instance && ticket.uncredited >= stream_credit &&
             core().is_paused_in_vain(*ticket.call, visited);
    });
  });
}

bool Scheduler::may_be_stuck(Visited& visited) const {
  return std::ranges::any_of(instances_, [&](auto& one) { return is_blocked(one, visited); });
}

bool Scheduler::are_all_blocked(Visited& visited) const {
  return !instances_.empty() && visited.is_stuck(&instances_, [&] {
    return std::ranges::all_of(instances_, [&](auto& one) { return is_blocked(one, visited); });
  });
}

// Fails one call, the newest, which wakes us to look again.
void Scheduler::break_deadlock() {
  Visited visited;
  if (!may_be_stuck(visited)) return;
  for (auto entry = tickets_.rbegin(); entry != tickets_.rend(); ++entry) {
    Ticket& ticket = entry->second;
    const bool may_fail = ticket.call->request.blocks_worker && !ticket.is_rescheduled;
    if (!may_fail || !waits_in_vain(ticket, visited)) continue;
    core().wake(*this);
    return refuse(ticket, Code::unavailable,
                  text("this call to model '", name(), "' would never end, because each of its ",
                       instances_.size(), " instances is waiting for a call like it",
                       is_stateful() ? ", or does not have its sequence" : ""));
  }
}

}  // namespace pyruntime
