// The default scheduler and the dynamic batcher: one queue, from which any instance takes batches.
#pragma once

#include <set>

#include "schedule/options.h"
#include "schedule/scheduler.h"

namespace pyruntime {

class QueueScheduler final : public Scheduler {
 public:
  QueueScheduler(Core& core, std::string name, std::int64_t version, Signature signature,
                 SchedulerOptions options);

  std::size_t waiting() const override { return queue_.size() + throttled_.size(); }

 private:
  void cancel(Call& call) override;
  void dispatch() override;
  void enqueue(Ticket& ticket) override;
  void restore(Ticket& ticket, Instance&) override { queue_.insert(ticket.place, *ticket.call); }
  void refuse(Ticket& ticket, Code code, std::string message) override;
  bool waits_in_vain(const Ticket& ticket, Visited& visited) const override {
    return queue_.contains(ticket.place) && are_all_blocked(visited);
  }
  void answer(Ticket& ticket, Response response) override;
  void fail(Ticket& ticket, Code code, std::string message) override;

  bool has_room(const Ticket& ticket);
  void add_to_queue(Ticket& ticket);
  void offer_jobs();
  Instance* next_instance();
  bool set_aside_throttled(std::size_t count);
  bool drop_late_head(const Instance& instance, std::size_t calls_per_job);
  void offer_head(Instance& instance, std::size_t count);
  void rebalance();
  bool withdraw(Ticket& ticket);
  void time_out(Ticket& ticket);
  void deliver(Ticket& ticket, Response&& response);
  void release_held();

  SchedulerOptions options_;
  bool offers_ahead_;
  Queue queue_;
  std::set<CallId> in_order_;  // only to preserve order: the open calls that are not set aside
  std::vector<Call*> batch_;   // the one being offered
  Timer batch_delay_;
};

}  // namespace pyruntime
