#include "schedule/queue_scheduler.h"

#include <algorithm>

#include "core/text.h"
#include "schedule/batcher.h"
#include "schedule/lateness.h"

namespace pyruntime {
namespace {

// A limit on the queue's size has to count every call that is not running, and only a worker
// knows whether it has claimed a job that was offered ahead.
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

void QueueScheduler::enqueue(Ticket& ticket) {
  Call& call = *ticket.call;
  const Context& context = *call.request.context;
  ticket.place = {.level = options_.level_for(context.priority), .turn = call.id};
  const QueuePolicy& policy = options_.policy_at(ticket.place.level);
  if (!has_room(ticket)) {
    return fail(
        ticket, Code::unavailable,
        text("Exceeds maximum queue size of ", policy.max_size, " for model '", name(), "'"));
  }

  if (const std::uint64_t wait = timeout_us(policy, context); wait != 0) {
    ticket.timeout.set(core().timers(), after(call.arrived, microseconds(wait)),
                       [this, &ticket] { time_out(ticket); });
  }
  for (Instance& instance : instances_) {
    const bool overtakes =
        instance.jobs.size() > 1 && ticket.place < instance.jobs.back().last_place;
    if (overtakes) recall(instance, 1);
  }
  add_to_queue(ticket);
  core().wake(*this);
}

// Calls that are set aside count only against a call that would join them, so that a client that
// does not read neither passes the limit nor uses up others' room.
bool QueueScheduler::has_room(const Ticket& ticket) {
  const std::uint64_t level = ticket.place.level;
  const std::size_t most = options_.policy_at(level).max_size;
  const auto fits = [&] {
    const std::size_t aside = ThrottledCalls::must_wait(*ticket.call) ? throttled_.size() : 0;
    return queue_.size_at(level) + aside < most;
  };
  if (most == 0 || fits()) return true;
  dispatch();  // calls of this same wake-up may not need to wait at all
  return fits();
}

void QueueScheduler::add_to_queue(Ticket& ticket) {
  queue_.insert(ticket.place, *ticket.call);
  if (options_.preserves_order) in_order_.insert(ticket.call->id);
}

void QueueScheduler::cancel(Call& call) {
  Ticket& ticket = tickets_.at(call.id);
  if (withdraw(ticket)) return fail(ticket, Code::cancelled, "the request was cancelled");
  if (ticket.instance != nullptr) ticket.instance->worker->cancel(call.id);
}

void QueueScheduler::time_out(Ticket& ticket) {
  if (!withdraw(ticket)) return;
  if (!options_.policy_at(ticket.place.level).delays) {
    return fail(ticket, Code::unavailable,
                text("Request timeout expired in the queue of model '", name(), "'"));
  }
  ticket.place.is_delayed = true;
  add_to_queue(ticket);
}

// Takes a call out of line, unless it has started.
bool QueueScheduler::withdraw(Ticket& ticket) {
  if (ticket.instance != nullptr) recall(*ticket.instance);
  core().wake(*this);
  return queue_.erase(ticket.place) || throttled_.erase(*ticket.call);
}

void QueueScheduler::dispatch() {
  batch_delay_.clear();
  rebalance();
  break_deadlock();
  throttled_.release([this](Call& call) { add_to_queue(tickets_.at(call.id)); });
  offer_jobs();
  if (!signature().is_decoupled) return;
  for (Instance& instance : instances_) unblock_senders(instance, queue_);
}

void QueueScheduler::offer_jobs() {
  while (!queue_.empty()) {
    Instance* instance = next_instance();
    if (instance == nullptr) return;
    const BatchPlan plan = plan_batch(queue_, signature(), options_, core().now());
    batch_delay_.set(core().timers(), plan.retry, [this] { core().wake(*this); });
    if (plan.calls == 0 || !(plan.is_full || instance->jobs.empty())) return;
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

bool QueueScheduler::drop_late_head(const Instance& instance, std::size_t calls_per_job) {
  const Call& head = *queue_.begin()->second;
  // One that found the instance idle always runs. A stream is of use long before it ends.
  if (head.request.due == never || head.arrived >= instance.busy_since ||
      signature().is_decoupled ||
      !is_head_too_late(queue_, {job_times_, calls_per_job, instances_.size()}, core().now())) {
    return false;
  }
  std::string why = text("model '", name(), "' is too busy to answer before the deadline");
  deliver(tickets_.at(queue_.pop().id),
          {.status = {Code::deadline_exceeded, std::move(why)}, .is_too_late = true});
  release_held();
  return true;
}

// No job waits behind another while an instance is idle.
void QueueScheduler::rebalance() {
  if (std::ranges::none_of(instances_, [](auto& one) { return one.jobs.empty(); })) return;
  for (Instance& instance : instances_) recall(instance, 1);
}

// The least busy of the instances that are idle, or may be offered a job ahead.
Scheduler::Instance* QueueScheduler::next_instance() {
  Instance* best = nullptr;
  for (Instance& instance : instances_) {
    const std::size_t jobs = instance.jobs.size();
    if (jobs != 0 && !(offers_ahead_ && takes_job(instance))) continue;
    if (best == nullptr ||
        std::pair(jobs, instance.open_calls) < std::pair(best->jobs.size(), best->open_calls)) {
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

void QueueScheduler::refuse(Ticket& ticket, Code code, std::string message) {
  invariant(queue_.erase(ticket.place) || throttled_.erase(*ticket.call));
  fail(ticket, code, std::move(message));
}

// The scheduler's own refusals do not wait their turn.
void QueueScheduler::fail(Ticket& ticket, Code code, std::string message) {
  for (Response& response : std::exchange(ticket.held, {})) deliver(ticket, std::move(response));
  in_order_.erase(ticket.call->id);
  Scheduler::fail(ticket, code, std::move(message));
  release_held();
}

void QueueScheduler::answer(Ticket& ticket, Response response) {
  if (!options_.preserves_order) return respond(ticket, std::move(response));
  if (ticket.call->request.blocks_worker) {  // an earlier call may be the one that waits for it
    deliver(ticket, std::move(response));
    return release_held();
  }
  ticket.held.push_back(std::move(response));
  // Blocking this sender could block the earlier call that it waits for.
  if (&ticket != &tickets_.begin()->second) regulate(*ticket.call);
  release_held();
}

void QueueScheduler::deliver(Ticket& ticket, Response&& response) {
  if (response.is_final) in_order_.erase(ticket.call->id);
  respond(ticket, std::move(response));
}

// No answer waits for a call that is set aside.
void QueueScheduler::release_held() {
  while (!in_order_.empty()) {
    Ticket& oldest = tickets_.at(*in_order_.begin());
    const bool has_ended = !oldest.held.empty() && oldest.held.back().is_final;
    for (Response& response : std::exchange(oldest.held, {})) deliver(oldest, std::move(response));
    if (!has_ended) return;
  }
}

}  // namespace pyruntime
