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
    std::optional<Response> held;  // until earlier calls are answered, to preserve order
  };
  struct Job {
    JobId id;
    std::vector<Call*> calls;
  };
  struct Instance {
    Worker* worker;
    std::deque<Job> jobs{};
    Instant busy_since{};  // when its oldest job became the oldest
  };

  void start(Call& call) override;
  void cancel(Call& call) override;
  void dispatch() override;

  Ticket& ticket_of(const Call& call) { return tickets_.at(call.id); }
  std::list<Instance>::iterator instance_of(const Worker& worker);
  bool has_room(std::uint64_t level);
  Instance* next_instance();
  void offer(Instance& instance, std::size_t count);
  void recall(Instance& instance, std::size_t keep = 0);
  void rebalance();
  bool withdraw(Ticket& ticket);
  void time_out(Ticket& ticket);
  void fail(Ticket& ticket, Code code, std::string message);
  void answer(Ticket& ticket, Response response);
  void release_held();

  SchedulerOptions options_;
  bool offers_ahead_;
  std::map<CallId, Ticket> tickets_;
  Queue queue_;
  std::list<Instance> instances_;
  JobId last_job_ = 0;
  std::optional<Duration> typical_job_;
  Timer batch_delay_;
  std::optional<std::string> unavailable_;
};

}  // namespace pyruntime
