#include "schedule/scheduler.h"

#include <algorithm>

#include "core/text.h"
#include "schedule/batcher.h"

namespace pyruntime {
namespace {

using namespace std::chrono_literals;

// Enough work to keep a worker busy while the server wakes and sends more.
constexpr Duration work_ahead = 200us;
// A worker that has spent this long on one job is offered no more: it may be stuck.
constexpr Duration stalled = 5ms;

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

Scheduler::Scheduler(Core& core, std::string name, std::int64_t version, Signature signature,
                     SchedulerOptions options)
    : Model(core, std::move(name), version, std::move(signature)),
      options_(std::move(options)),
      offers_ahead_(!limits_queue(options_)) {}

void Scheduler::add_worker(Worker& worker) {
  instances_.push_back({&worker});
  unavailable_.reset();
  core().wake(*this);
}

void Scheduler::start(Call& call) {
  const Context& context = *call.request.context;
  Ticket& ticket = tickets_[call.id];
  ticket.call = &call;
  ticket.place = {.level = options_.level_for(context.priority), .call = call.id};
  const QueuePolicy& policy = options_.policy_at(ticket.place.level);
  if (unavailable_) return fail(ticket, Code::unavailable, *unavailable_);
  if (!has_room(ticket.place.level)) {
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
  queue_.insert(ticket.place, call);
  core().wake(*this);
}

bool Scheduler::has_room(std::uint64_t level) {
  const std::size_t most = options_.policy_at(level).max_size;
  if (most == 0 || queue_.size_at(level) < most) return true;
  dispatch();  // calls of this same wake-up may not need to wait at all
  return queue_.size_at(level) < most;
}

void Scheduler::cancel(Call& call) {
  Ticket& ticket = ticket_of(call);
  if (withdraw(ticket)) return fail(ticket, Code::cancelled, "the request was cancelled");
  if (ticket.instance != nullptr) ticket.instance->worker->cancel(call.id);
}

void Scheduler::regulate(Call& call) {
  Ticket& ticket = ticket_of(call);
  if (call.is_paused || ticket.instance == nullptr || ticket.uncredited < stream_credit / 2) return;
  ticket.instance->worker->credit(call.id, std::exchange(ticket.uncredited, 0));
}

void Scheduler::assign(Ticket& ticket, Instance* instance) {
  if (ticket.instance != nullptr) --ticket.instance->open_calls;
  if (instance != nullptr) ++instance->open_calls;
  ticket.instance = instance;
}

void Scheduler::time_out(Ticket& ticket) {
  if (!withdraw(ticket)) return;
  if (!options_.policy_at(ticket.place.level).delays) {
    return fail(ticket, Code::unavailable,
                text("Request timeout expired in the queue of model '", name(), "'"));
  }
  ticket.place.is_delayed = true;
  queue_.insert(ticket.place, *ticket.call);
}

// Takes a call out of line, unless it has started.
bool Scheduler::withdraw(Ticket& ticket) {
  if (ticket.instance != nullptr) recall(*ticket.instance);
  core().wake(*this);
  return queue_.erase(ticket.place);
}

// Returns an instance's unclaimed jobs to the queue, except for its oldest `keep`.
void Scheduler::recall(Instance& instance, std::size_t keep) {
  while (instance.jobs.size() > keep && instance.worker->revoke(instance.jobs.back().id)) {
    for (const CallId call : instance.jobs.back().calls) {
      const auto found = tickets_.find(call);
      // Only a corrupt worker answers a call that it has not claimed.
      if (found == tickets_.end() || found->second.instance == nullptr) continue;
      assign(found->second, nullptr);
      queue_.insert(found->second.place, *found->second.call);
    }
    instance.jobs.pop_back();
  }
}

void Scheduler::dispatch() {
  batch_delay_.clear();
  rebalance();
  break_deadlock();
  while (!queue_.empty()) {
    Instance* instance = next_instance();
    if (instance == nullptr) return;
    const BatchPlan plan = plan_batch(queue_, signature(), options_, core().now());
    batch_delay_.set(core().timers(), plan.retry, [this] { core().wake(*this); });
    if (plan.calls == 0 || !(plan.is_full || instance->jobs.empty())) return;
    offer(*instance, plan.calls);
  }
}

// No job waits behind another while an instance is idle.
void Scheduler::rebalance() {
  if (std::ranges::none_of(instances_, [](auto& one) { return one.jobs.empty(); })) return;
  for (Instance& instance : instances_) recall(instance, 1);
}

// The least busy of the instances that are idle, or may be offered a job ahead.
Scheduler::Instance* Scheduler::next_instance() {
  Instance* best = nullptr;
  for (Instance& instance : instances_) {
    const std::size_t jobs = instance.jobs.size();
    const bool takes_more = offers_ahead_ && typical_job_ && jobs < max_jobs_per_worker &&
                            *typical_job_ * jobs < work_ahead && instance.awaited.empty() &&
                            core().now() - instance.busy_since < stalled;
    if (jobs != 0 && !takes_more) continue;
    if (best == nullptr ||
        std::pair(jobs, instance.open_calls) < std::pair(best->jobs.size(), best->open_calls)) {
      best = &instance;
    }
  }
  return best;
}

void Scheduler::offer(Instance& instance, std::size_t count) {
  if (instance.jobs.empty()) instance.busy_since = core().now();
  Job& job = instance.jobs.emplace_back(Job{++last_job_, {}});
  job.calls.reserve(count);
  batch_.clear();
  while (batch_.size() < count) {
    const auto [place, call] = *queue_.begin();
    queue_.erase(place);
    assign(ticket_of(*call), &instance);
    job.calls.push_back(call->id);
    job.last_place = place;
    job.rows += call->weight();
    batch_.push_back(call);
  }
  instance.worker->offer(job.id, batch_);
}

void Scheduler::on_result(Worker& worker, JobResult result) {
  Instance& instance = *instance_of(worker);
  bool fits_job = !instance.jobs.empty() && instance.jobs.front().id == result.job &&
                  instance.jobs.front().calls.size() == result.responses.size();
  for (std::size_t i = 0; fits_job && i < result.responses.size(); ++i) {
    fits_job =
        !result.responses[i] || ticket_at(instance, instance.jobs.front().calls[i]) != nullptr;
  }
  if (!fits_job) throw Error(Code::internal, "its result matches no job");
  const Job job = std::move(instance.jobs.front());
  instance.jobs.pop_front();
  instance.busy_since = core().now();
  instance.awaited.clear();

  const Timing& timing = result.timing;
  const Duration took = timing.compute_input + timing.compute_infer + timing.compute_output;
  typical_job_ = typical_job_ ? (*typical_job_ * 3 + took) / 4 : took;

  bool all_failed = true;
  for (std::size_t i = 0; i < job.calls.size(); ++i) {
    std::optional<Response>& response = result.responses[i];
    all_failed = all_failed && response && !response->status.ok();
    if (!response) continue;
    response->timing = timing;
    response->is_final = true;
    response->is_empty = false;
    answer(tickets_.at(job.calls[i]), result.started, std::move(*response));
  }
  if (!all_failed) statistics().add_execution(job.rows, timing);
  core().wake(*this);
}

void Scheduler::on_response(Worker& worker, CallId call, Instant started, Response response) {
  Ticket* ticket = ticket_at(*instance_of(worker), call);
  const bool needs_decoupled = !response.is_final || response.is_empty;
  if (ticket == nullptr || (needs_decoupled && !signature().is_decoupled)) {
    throw Error(Code::internal, "its response matches no request");
  }
  answer(*ticket, started, std::move(response));
}

Scheduler::Ticket* Scheduler::ticket_at(const Instance& instance, CallId call) {
  const auto found = tickets_.find(call);
  return found != tickets_.end() && found->second.instance == &instance ? &found->second : nullptr;
}

void Scheduler::on_worker_lost(Worker& worker, const std::string& cause) {
  const auto instance = instance_of(worker);
  recall(*instance);
  // A claimed call may have had its inputs overwritten, so it cannot run again.
  std::vector<CallId> claimed;
  for (const auto& [call, ticket] : tickets_) {
    if (ticket.instance == &*instance) claimed.push_back(call);
  }
  for (const CallId call : claimed) {
    fail(tickets_.at(call), Code::internal,
         text("a worker of model '", name(), "' ", cause, " while it ran this request"));
  }
  instances_.erase(instance);
  core().wake(*this);
}

void Scheduler::give_up(const std::string& reason) {
  if (!instances_.empty()) return;
  unavailable_ = text("model '", name(), "' is unavailable: ", reason);
  while (!queue_.empty()) {
    const auto [place, call] = *queue_.begin();
    queue_.erase(place);
    fail(ticket_of(*call), Code::unavailable, *unavailable_);
  }
}

std::list<Scheduler::Instance>::iterator Scheduler::instance_of(const Worker& worker) {
  const auto found = std::ranges::find(instances_, &worker, &Instance::worker);
  invariant(found != instances_.end());
  return found;
}

// The scheduler's own refusals do not wait their turn.
void Scheduler::fail(Ticket& ticket, Code code, std::string message) {
  assign(ticket, nullptr);
  for (Response& response : std::exchange(ticket.held, {})) respond(ticket, std::move(response));
  respond(ticket, {.status = {code, std::move(message)}});
  release_held();
}

void Scheduler::answer(Ticket& ticket, Instant started, Response response) {
  response.timing.queue = std::max(started - ticket.call->arrived, Duration{});
  if (response.is_final) {
    assign(ticket, nullptr);
  } else {
    ticket.uncredited += stream_cost(response);
  }
  if (!options_.preserves_order) return respond(ticket, std::move(response));
  if (ticket.call->request.blocks_worker) {  // an earlier call may be the one that waits for it
    respond(ticket, std::move(response));
    return release_held();
  }
  ticket.held.push_back(std::move(response));
  // Blocking this sender could block the earlier call that it waits for.
  if (&ticket != &tickets_.begin()->second) regulate(*ticket.call);
  release_held();
}

void Scheduler::respond(Ticket& ticket, Response response) {
  Call& call = *ticket.call;
  if (response.is_final) tickets_.erase(call.id);
  core().respond(call, std::move(response));
}

void Scheduler::release_held() {
  while (!tickets_.empty() && !tickets_.begin()->second.held.empty()) {
    Ticket& oldest = tickets_.begin()->second;
    for (Response& response : std::exchange(oldest.held, {})) respond(oldest, std::move(response));
  }
}

}  // namespace pyruntime
