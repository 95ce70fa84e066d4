// The default scheduler and the dynamic batcher: one queue, from which any instance takes batches.
#pragma once

#include <set>

#include "scheduler/options.h"
#include "scheduler/scheduler.h"

namespace pyruntime {

class QueueScheduler final : public Scheduler {
 public:
  QueueScheduler(Core& core, std::string name, std::int64_t version, Signature signature,
                 SchedulerOptions options);

  std::size_t waiting() const override { return queue_.size() + throttled_.size(); }

 private:
  void cancel(Call& call) override;
  void dispatch() override;
  void enqueue(QueueEntry& entry) override;
  void restore(QueueEntry& entry, Instance&) override { queue_.insert(entry.place, *entry.call); }
  void refuse(QueueEntry& entry, Code code, std::string message) override;
  bool waits_in_vain(const QueueEntry& entry, DeadlockSearch& search) const override {
    return queue_.contains(entry.place) && are_all_blocked(search);
  }
  void answer(QueueEntry& entry, Response response) override;
  void fail(QueueEntry& entry, Code code, std::string message) override;

  bool has_room(const QueueEntry& entry);
  void add_to_queue(QueueEntry& entry);
  void offer_batches();
  Instance* next_instance();
  bool set_aside_throttled(std::size_t count);
  bool drop_late_head(const Instance& instance, std::size_t calls_per_batch);
  void offer_head(Instance& instance, std::size_t count);
  void rebalance();
  bool withdraw(QueueEntry& entry);
  void time_out(QueueEntry& entry);
  void deliver(QueueEntry& entry, Response&& response);
  void release_held();

  SchedulerOptions options_;
  bool offers_ahead_;
  Queue queue_;
  std::set<CallId> in_order_;  // only to preserve order: the open calls that are not set aside
  std::vector<Call*> batch_;   // the one being offered
  Timer batch_delay_;
};

}  // namespace pyruntime
