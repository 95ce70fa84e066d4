// The scheduler of every model that has no sequences. Calls wait in one queue, by priority and
// arrival, and any instance takes batches from its head. scheduler/batch_planner.h decides which
// calls form a batch. This class applies the queue policy: size limits and timeouts.
#pragma once

#include "scheduler/batch_planner.h"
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
  void restore(QueueEntry& entry) override { queue_.insert(entry.position, *entry.call); }
  void refuse(QueueEntry& entry, Code code, std::string message) override;
  bool waits_for_blocked_instances(const QueueEntry& entry, DeadlockSearch& search) const override {
    return queue_.contains(entry.position) && are_all_blocked(search);
  }

  bool has_room(const QueueEntry& entry);
  void add_to_queue(QueueEntry& entry);
  void offer_batches();
  Instance* next_instance();
  bool set_aside_throttled();
  bool withdraw(QueueEntry& entry);
  void time_out(QueueEntry& entry);

  // load_shedding.cpp
  bool drop_late_head(const Instance& instance, std::size_t calls_per_batch);
  bool is_head_too_late(std::size_t calls_per_batch) const;

  SchedulerOptions options_;
  bool offers_ahead_;
  RequestQueue queue_;
  BatchPlanner planner_{signature(), options_, costs_};
  std::vector<Call*> batch_;  // the one being offered
  Timer batch_delay_;
};

}  // namespace pyruntime
