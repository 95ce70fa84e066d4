// Queues a model's calls, and hands them to its instances in batches.
//
// A quick worker is offered jobs ahead, so that it need not sleep between them. Such a job still
// counts as waiting: it is recalled for a cancel, a timeout, a more urgent call or an idle sibling.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <optional>

#include "core/core.h"
#include "schedule/options.h"
#include "schedule/queue.h"
#include "schedule/worker.h"

namespace pyruntime {

class Scheduler final : public Model {
 public:
  Scheduler(Core& core, std::string name, std::int64_t version, Signature signature,
            SchedulerOptions options);

  bool is_ready() const override { return !instances_.empty(); }
  std::size_t waiting() const override { return queue_.size(); }

  void add_worker(Worker& worker);
  // Throws Error, and changes nothing, if this does not answer the worker's oldest job.
  void on_result(Worker& worker, JobResult result);
  // A response apart from a job's result: one of a stream, say. Throws Error as `on_result` does.
  void on_response(Worker& worker, CallId call, Instant started, Response response);
  // The worker's job cannot end before `call`, which its model made, is answered.
  void on_wait(Worker& worker, CallId call);
  // The calls it had claimed fail. The others wait, for a sibling or a replacement.
  void on_worker_lost(Worker& worker, const std::string& cause);
  // No replacement is coming soon. If no worker is left, calls fail until one is added.
  void give_up(const std::string& reason);

 private:
  struct Instance;
  struct Ticket {
    Call* call = nullptr;
    Place place;
    Instance* instance = nullptr;  // while it is offered or running
    Timer timeout;
    std::vector<Response> held;  // until earlier calls are answered, to preserve order
    std::size_t uncredited = 0;
  };
  struct Job {
    JobId id;
    std::vector<CallId> calls;  // of which some may have ended, once it is claimed
    Place last_place{};
    std::uint32_t rows = 0;
  };
  struct Instance {
    Worker* worker;
    std::deque<Job> jobs{};
    Instant busy_since{};           // when its oldest job became the oldest
    std::size_t open_calls = 0;     // a stream's call may outlast its job
    std::vector<CallId> awaited{};  // by its oldest job
  };

  void start(Call& call) override;
  void cancel(Call& call) override;
  void regulate(Call& call) override;
  bool is_stuck(const Call& call, Visited& visited) const override;
  void dispatch() override;

  Ticket& ticket_of(const Call& call) { return tickets_.at(call.id); }
  Ticket* ticket_at(const Instance& instance, CallId call);
  std::list<Instance>::iterator instance_of(const Worker& worker);
  bool has_room(std::uint64_t level);
  bool is_blocked(const Instance& instance, Visited& visited) const;
  bool are_all_blocked(Visited& visited) const;
  void break_deadlock();
  static void assign(Ticket& ticket, Instance* instance);
  Instance* next_instance();
  void offer(Instance& instance, std::size_t count);
  void recall(Instance& instance, std::size_t keep = 0);
  void rebalance();
  bool withdraw(Ticket& ticket);
  void time_out(Ticket& ticket);
  void fail(Ticket& ticket, Code code, std::string message);
  void answer(Ticket& ticket, Instant started, Response response);
  void respond(Ticket& ticket, Response response);
  void release_held();

  SchedulerOptions options_;
  bool offers_ahead_;
  std::map<CallId, Ticket> tickets_;
  Queue queue_;
  std::list<Instance> instances_;
  std::vector<Call*> batch_;  // the one being offered
  JobId last_job_ = 0;
  std::optional<Duration> typical_job_;
  Timer batch_delay_;
  std::optional<std::string> unavailable_;
};

}  // namespace pyruntime
