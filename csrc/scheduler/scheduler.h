// A model's instances, and the batches that they have. A subclass decides where a call waits, and
// which calls make a batch.
//
// A quick worker is offered batches ahead, so that it need not sleep between them. Such a batch
// still counts as waiting: it is recalled for a cancel, a timeout, a more urgent call or an idle
// sibling.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <optional>

#include "core/core.h"
#include "core/throttled_calls.h"
#include "scheduler/recent_times.h"
#include "scheduler/request_queue.h"
#include "scheduler/worker_interface.h"

namespace pyruntime {

class Scheduler : public Model {
 public:
  using Model::Model;

  bool is_ready() const override { return !instances_.empty(); }

  bool may_be_stuck(DeadlockSearch& search) const final;

  void add_worker(Worker& worker);
  // Throws Error, and changes nothing, if this does not answer the worker's oldest batch.
  void on_result(Worker& worker, BatchResult result);
  // A response apart from a batch's result: one of a stream, say. Throws Error as `on_result` does.
  void on_response(Worker& worker, CallId call, Instant started, Response response);
  // The worker's batch cannot end before `call`, which its model made, is answered.
  void on_wait(Worker& worker, CallId call);
  // The calls it had claimed fail. The others wait, for a sibling or a replacement.
  void on_worker_lost(Worker& worker, const std::string& cause);
  // No replacement is coming soon. If no worker is left, calls fail until one is added.
  void give_up(const std::string& reason);
  // Since when the worker has had its oldest batch, and sent nothing for it. Never if it has none,
  // or if the batch may be waiting for a caller to read its stream.
  Instant silent_since(const Worker& worker);
  // For how long the worker has had work, but none that anybody waits for. It counts from the first
  // time that this was asked and found so, and so costs batches nothing.
  Duration time_abandoned(const Worker& worker, Instant now);

 protected:
  struct Instance;
  struct QueueEntry {
    Call* call = nullptr;
    Place place;
    Instance* instance = nullptr;  // while it is offered or running
    bool is_rescheduled = false;   // it has run, and stays with its instance until it ends
    Timer timeout;
    std::vector<Response> held;  // until earlier calls are answered, to preserve order
    std::size_t uncredited = 0;
  };
  struct Batch {
    BatchId id;
    std::vector<CallId> calls;  // of which some may have ended, once it is claimed
    std::uint32_t rows = 0;
    Place last_place{};
  };
  // A batch's calls to one model, of which some may have ended.
  struct AwaitedCalls {
    std::weak_ptr<Model> model;
    std::vector<CallId> calls{};
    std::size_t sweep_at = 0;
  };
  struct Instance {
    Worker* worker;
    std::deque<Batch> batches{};
    Instant busy_since{};                 // when its oldest batch became the oldest
    std::size_t open_calls = 0;           // a stream's call may outlast its batch
    std::vector<AwaitedCalls> awaited{};  // by its oldest batch
    Instant streamed{};                   // when a stream of its oldest batch last moved
    Instant abandoned_since = never;
  };

  void update_flow_control(Call& call) override;

  // Whether the instance is idle, or may be offered a batch ahead.
  bool takes_batch(const Instance& instance) const;
  void offer(Instance& instance, std::span<Call* const> calls);
  // Takes back an instance's unclaimed batches, except for its oldest `keep`.
  void recall(Instance& instance, std::size_t keep = 0);
  // A final response ends the ticket.
  void respond(QueueEntry& entry, Response&& response);
  // For a call that no living worker has claimed.
  virtual void fail(QueueEntry& entry, Code code, std::string message);

  bool is_blocked(const Instance& instance, DeadlockSearch& search) const;
  bool are_all_blocked(DeadlockSearch& search) const;
  void break_deadlock();

  // stalled_readers.cpp. `waiting` are the calls that the instance might run next.
  void unblock_senders(Instance& instance, const Queue& waiting);
  // Null unless a client's request led to the call.
  ConnectionQuota* connection_of(const Call& call) const;

  std::map<CallId, QueueEntry> entries_;
  std::list<Instance> instances_;
  RecentTimes batch_times_;
  ThrottledCalls throttled_{core(), *this};

 private:
  // Finds a new call its place to wait, or fails it.
  virtual void enqueue(QueueEntry& entry) = 0;
  // The call's batch was recalled, and it waits again.
  virtual void restore(QueueEntry& entry, Instance& instance) = 0;
  // Fails a call that is waiting.
  virtual void refuse(QueueEntry& entry, Code code, std::string message) = 0;
  // Whether the call is waiting, and only for instances that are blocked.
  virtual bool waits_in_vain(const QueueEntry& entry, DeadlockSearch& search) const = 0;
  // Takes a response of the model's, and owes it a `respond`.
  virtual void answer(QueueEntry& entry, Response response) = 0;
  virtual bool reschedules() const { return false; }
  // Whether the call, though it may be waiting, could run on no other worker than this instance's.
  virtual bool needs_state_of(const QueueEntry&, const Instance&) const { return false; }
  // Follows the responses that came with the batch's result.
  virtual void on_batch_end(Instance&, const Batch&, std::span<const CallId> /*rescheduled*/) {}
  virtual void on_instance_added(Instance&) {}
  // Its unclaimed batches have been recalled. Afterwards, the calls that it still has fail.
  virtual void on_instance_lost(Instance&, const std::string& /*cause*/) {}

  void start(Call& call) final;
  bool is_stuck(const Call& call, DeadlockSearch& search) const final;

  bool is_abandoned(const Instance& instance) const;
  bool would_fail_with(const QueueEntry& entry, const Instance& instance) const;
  bool has_stuck_sender(const Instance& instance, DeadlockSearch& search) const;

  QueueEntry* entry_at(const Instance& instance, CallId call);
  std::list<Instance>::iterator instance_of(const Worker& worker);
  bool do_others_wait(const Instance& instance, const Queue& waiting,
                      const ConnectionQuota* connection);
  bool answers_oldest_batch(const Instance& instance, const BatchResult& result);
  void take_response(QueueEntry& entry, Instant started, Response&& response);
  static bool is_in_oldest_batch(const QueueEntry& entry);
  static void assign(QueueEntry& entry, Instance* instance);

  BatchId last_batch_ = 0;
  std::optional<Duration> typical_batch_;
  std::optional<std::string> unavailable_;
};

}  // namespace pyruntime
