#include "schedule/scheduler.h"

#include <algorithm>

#include "core/text.h"

namespace pyruntime {
namespace {

using namespace std::chrono_literals;

// Enough work to keep a worker busy while the server wakes and sends more.
constexpr Duration work_ahead = 200us;
// A worker that has spent this long on one job is offered no more: it may be stuck.
constexpr Duration stalled = 5ms;

}  // namespace

void Scheduler::add_worker(Worker& worker) {
  on_instance_added(instances_.emplace_back(Instance{&worker}));
  unavailable_.reset();
  core().wake(*this);
}

void Scheduler::start(Call& call) {
  Ticket& ticket = tickets_[call.id];
  ticket.call = &call;
  if (unavailable_) return fail(ticket, Code::unavailable, *unavailable_);
  enqueue(ticket);
}

void Scheduler::regulate(Call& call) {
  Ticket& ticket = tickets_.at(call.id);
  if (is_in_oldest_job(ticket)) ticket.instance->streamed = core().now();
  if (call.is_paused) return core().wake(*this);  // to `unblock_senders`, if others wait
  if (ticket.instance == nullptr || ticket.uncredited < stream_credit / 2) return;
  ticket.instance->worker->credit(call.id, std::exchange(ticket.uncredited, 0));
}

Instant Scheduler::silent_since(const Worker& worker) {
  const Instance& instance = *instance_of(worker);
  if (instance.jobs.empty()) return never;
  for (const CallId call : instance.jobs.front().calls) {
    const Ticket* ticket = ticket_at(instance, call);
    if (ticket != nullptr && ticket->call->is_paused && signature().is_decoupled) return never;
  }
  return signature().is_decoupled ? std::max(instance.busy_since, instance.streamed)
                                  : instance.busy_since;
}

bool Scheduler::is_in_oldest_job(const Ticket& ticket) {
  return ticket.instance != nullptr && !ticket.instance->jobs.empty() &&
         std::ranges::count(ticket.instance->jobs.front().calls, ticket.call->id) != 0;
}

void Scheduler::assign(Ticket& ticket, Instance* instance) {
  if (ticket.instance != nullptr) --ticket.instance->open_calls;
  if (instance != nullptr) ++instance->open_calls;
  ticket.instance = instance;
}

bool Scheduler::takes_job(const Instance& instance) const {
  const std::size_t jobs = instance.jobs.size();
  return jobs == 0 ||
         (typical_job_ && jobs < max_jobs_per_worker && *typical_job_ * jobs < work_ahead &&
          instance.awaited.empty() && core().now() - instance.busy_since < stalled);
}

void Scheduler::offer(Instance& instance, std::span<Call* const> calls) {
  if (instance.jobs.empty()) instance.busy_since = core().now();
  Job& job = instance.jobs.emplace_back(Job{++last_job_, {}});
  job.calls.reserve(calls.size());
  for (const Call* call : calls) {
    job.calls.push_back(call->id);
    job.rows += call->weight();
    if (is_filler(call->id)) continue;
    Ticket& ticket = tickets_.at(call->id);
    assign(ticket, &instance);
    job.last_place = ticket.place;
  }
  instance.worker->offer(job.id, calls);
}

void Scheduler::recall(Instance& instance, std::size_t keep) {
  while (instance.jobs.size() > keep && instance.worker->revoke(instance.jobs.back().id)) {
    for (const CallId call : instance.jobs.back().calls) {
      const auto found = tickets_.find(call);
      // Only a corrupt worker answers a call that it has not claimed.
      if (found == tickets_.end() || found->second.instance == nullptr) continue;
      if (!found->second.is_rescheduled) assign(found->second, nullptr);
      restore(found->second, instance);
    }
    instance.jobs.pop_back();
  }
}

bool Scheduler::answers_oldest_job(const Instance& instance, const JobResult& result) {
  if (instance.jobs.empty() || instance.jobs.front().id != result.job) return false;
  const std::vector<CallId>& calls = instance.jobs.front().calls;
  if (calls.size() != result.responses.size()) return false;
  auto rescheduled = result.rescheduled.begin();
  for (std::size_t i = 0; i < calls.size(); ++i) {
    if (is_filler(calls[i])) continue;
    if (!result.responses[i]) {
      if (rescheduled == result.rescheduled.end() || *rescheduled != calls[i]) continue;
      if (!reschedules()) return false;
      ++rescheduled;
    }
    if (ticket_at(instance, calls[i]) == nullptr) return false;
  }
  return rescheduled == result.rescheduled.end();
}

void Scheduler::on_result(Worker& worker, JobResult result) {
  Instance& instance = *instance_of(worker);
  if (!answers_oldest_job(instance, result))
    throw Error(Code::internal, "its result matches no job");
  const Job job = std::move(instance.jobs.front());
  instance.jobs.pop_front();
  instance.busy_since = core().now();
  instance.awaited.clear();

  const Timing& timing = result.timing;
  const Duration took = timing.compute_input + timing.compute_infer + timing.compute_output;
  typical_job_ = typical_job_ ? (*typical_job_ * 3 + took) / 4 : took;
  job_times_.add(took);

  bool all_failed = true;
  for (std::size_t i = 0; i < job.calls.size(); ++i) {
    if (is_filler(job.calls[i])) continue;
    std::optional<Response>& response = result.responses[i];
    all_failed = all_failed && response && !response->status.ok();
    if (!response) continue;
    response->timing = timing;
    response->is_final = true;
    response->is_empty = false;
    take_response(tickets_.at(job.calls[i]), result.started, std::move(*response));
  }
  if (!all_failed) statistics().add_execution(job.rows, timing);
  on_job_end(instance, job, result.rescheduled);
  core().wake(*this);
}

void Scheduler::on_response(Worker& worker, CallId call, Instant started, Response response) {
  if (is_filler(call)) return worker.credit(call, stream_cost(response));
  Ticket* ticket = ticket_at(*instance_of(worker), call);
  const bool needs_decoupled = !response.is_final || response.is_empty;
  if (ticket == nullptr || (needs_decoupled && !signature().is_decoupled)) {
    throw Error(Code::internal, "its response matches no request");
  }
  take_response(*ticket, started, std::move(response));
}

Scheduler::Ticket* Scheduler::ticket_at(const Instance& instance, CallId call) {
  const auto found = tickets_.find(call);
  return found != tickets_.end() && found->second.instance == &instance ? &found->second : nullptr;
}

void Scheduler::on_worker_lost(Worker& worker, const std::string& cause) {
  const auto instance = instance_of(worker);
  recall(*instance);
  on_instance_lost(*instance, cause);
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
  const std::string why = text("model '", name(), "' is unavailable: ", reason);
  unavailable_ = why;
  // With no instance, every call is waiting.
  while (!tickets_.empty()) refuse(tickets_.begin()->second, Code::unavailable, why);
}

std::list<Scheduler::Instance>::iterator Scheduler::instance_of(const Worker& worker) {
  const auto found = std::ranges::find(instances_, &worker, &Instance::worker);
  invariant(found != instances_.end());
  return found;
}

void Scheduler::fail(Ticket& ticket, Code code, std::string message) {
  Status status{code, std::move(message)};
  status.is_worker_lost = ticket.instance != nullptr && code == Code::internal;
  assign(ticket, nullptr);
  respond(ticket, {.status = std::move(status)});
}

void Scheduler::take_response(Ticket& ticket, Instant started, Response&& response) {
  response.timing.queue = std::max(started - ticket.call->arrived, Duration{});
  if (response.is_final) {
    assign(ticket, nullptr);
  } else {
    ticket.uncredited += stream_cost(response);
  }
  answer(ticket, std::move(response));
}

void Scheduler::respond(Ticket& ticket, Response&& response) {
  Call& call = *ticket.call;
  if (response.is_final) tickets_.erase(call.id);
  core().respond(call, std::move(response));
}

}  // namespace pyruntime
