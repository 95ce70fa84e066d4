// The base class of the schedulers, which stand between a model's calls and its workers. It keeps
// track of the instances and of the batches that each has, and turns results into responses. A
// subclass decides where a call waits, and which calls form a batch.
//
// The core calls it as a Model. A worker's link (ipc/worker_link.h) calls the public methods.
//
// A batch is first offered to a worker, which claims it when it starts on it. A fast worker is
// offered several ahead, so that it need not sleep between them. An unclaimed batch still counts as
// waiting: it is recalled for a cancel, a timeout, a more urgent call or an idle instance.
#pragma once

#include "core/core.h"
#include "core/throttled_calls.h"
#include "scheduler/batch_costs.h"
#include "scheduler/recent_times.h"
#include "scheduler/request_queue.h"
#include "scheduler/worker_interface.h"

namespace pyruntime {

class Scheduler : public Model {
 public:
  bool is_ready() const override { return !instances_.empty(); }
  bool preserves_order() const final { return preserves_order_; }

  bool may_be_stuck(DeadlockSearch& search) const final;

  void add_worker(Worker& worker);
  // Throws Error, and changes nothing, if this does not answer the worker's oldest batch.
  void on_result(Worker& worker, BatchResult result);
  // A response that is not part of a batch's result, such as one of a stream. Throws as above.
  void on_response(Worker& worker, CallId call, Instant started, Response response);
  // The worker's model has made `call`, and its batch cannot end before that is answered.
  void on_wait(Worker& worker, CallId call);
  // The calls that it had claimed fail. The others wait for another instance or a replacement.
  void on_worker_lost(Worker& worker, const std::string& cause);
  // No replacement is coming soon. If no worker is left, calls fail until one is added.
  void give_up(const std::string& reason);
  // Calls back once, as soon as calls wait while every instance is busy. Null cancels that.
  void when_backlogged(std::function<void()> callback) {
    on_backlog_ = std::move(callback);
    if (on_backlog_) core().wake(*this);
  }
  // Since when the worker has had its oldest batch, and sent nothing for it. Never if it has none,
  // or if the batch may be waiting for a caller to read its stream.
  Instant silent_since(const Worker& worker);
  // For how long the worker has only had calls that nobody waits for. The supervisor polls it, to
  // replace a hung worker. It counts from the poll that first saw that, so batches pay nothing.
  Duration time_abandoned(const Worker& worker, Instant now);

 protected:
  struct Instance;
  // The scheduler's record of one open call.
  struct QueueEntry {
    Call* call = nullptr;
    QueuePosition position;
    Instance* instance = nullptr;  // while it is offered or running
    bool is_rescheduled = false;   // it has run, and stays with its instance until it ends
    Timer timeout;
    std::vector<Response> held;  // until earlier calls are answered, to preserve order
    // The cost of the stream's responses that the worker has not been credited for.
    std::size_t uncredited = 0;
  };
  struct Batch {
    BatchId id;
    std::vector<CallId> calls;  // of which some may have ended, once it is claimed
    std::uint32_t rows = 0;
    QueuePosition last_position{};
    BatchSize size{};  // with no rows, its time is not added to `costs_`
  };
  // The calls that a running batch has made to one other model. Some may have ended.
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
    Instant last_streamed{};              // when a stream of its oldest batch last made progress
    Instant abandoned_since = never;
  };

  Scheduler(Core& core, std::string name, std::int64_t version, Signature signature,
            bool preserves_order)
      : Model(core, std::move(name), version, std::move(signature)),
        preserves_order_(preserves_order) {}

  void update_flow_control(Call& call) override;

  // Whether the instance is idle, or may be offered a batch ahead.
  bool can_take_batch(const Instance& instance) const;
  void offer(Instance& instance, std::span<Call* const> calls, const BatchSize& size = {});
  // Takes back an instance's unclaimed batches, except for its oldest `keep`.
  void recall(Instance& instance, std::size_t keep = 0);
  // Fails a call that no living worker has claimed.
  void fail(QueueEntry& entry, Code code, std::string message);

  // For `preserve_ordering`. Later responses wait for a call from when it is added until it is
  // removed or answered. A final response destroys the entry.
  void add_to_ordering(const Call& call);
  void remove_from_ordering(const Call& call);
  void respond_in_order(QueueEntry& entry, Response&& response);
  void respond_out_of_order(QueueEntry& entry, Response&& response);

  // deadlock_detection.cpp. An instance is blocked if it waits for a call that can never end.
  bool is_blocked(const Instance& instance, DeadlockSearch& search) const;
  bool are_all_blocked(DeadlockSearch& search) const;
  void break_deadlock();

  // blocked_streams.cpp. `waiting` are the calls that the instance might run next.
  void unblock_senders(Instance& instance, const RequestQueue& waiting);
  // The connection of the client whose request led to the call, or null.
  ConnectionQuota* connection_of(const Call& call) const;

  std::map<CallId, QueueEntry> entries_;
  std::list<Instance> instances_;
  std::function<void()> on_backlog_;
  RecentTimes batch_times_;
  BatchCosts costs_;
  ThrottledCalls throttled_{core(), *this};

 private:
  // Queues a new call, or fails it.
  virtual void enqueue(QueueEntry& entry) = 0;
  // The call's batch was recalled, and it waits again.
  virtual void restore(QueueEntry& entry) = 0;
  // Fails a call that is waiting.
  virtual void refuse(QueueEntry& entry, Code code, std::string message) = 0;
  // Whether the call is waiting, and only for instances that are blocked.
  virtual bool waits_for_blocked_instances(const QueueEntry& entry,
                                           DeadlockSearch& search) const = 0;
  // Takes one of the model's responses, and must pass it to `respond_in_order`.
  virtual void answer(QueueEntry& entry, Response response) {
    respond_in_order(entry, std::move(response));
  }
  virtual bool reschedules() const { return false; }
  // Whether the call, though it may be waiting, could run on no other worker than this instance's.
  virtual bool needs_state_of(const QueueEntry&, const Instance&) const { return false; }
  // Called after the responses that came with the batch's result.
  virtual void on_batch_end(const Batch&, std::span<const CallId> /*rescheduled*/) {}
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
  bool do_others_wait(const Instance& instance, const RequestQueue& waiting,
                      const ConnectionQuota* connection);
  bool answers_oldest_batch(const Instance& instance, const BatchResult& result);
  void take_response(QueueEntry& entry, Instant started, Response&& response);
  void respond(QueueEntry& entry, Response&& response);
  SequenceId ordering_group(const Call& call) const;
  void release_held(const SequenceId& group);
  static bool is_in_oldest_batch(const QueueEntry& entry);
  static void assign(QueueEntry& entry, Instance* instance);

  bool preserves_order_;
  std::set<std::pair<SequenceId, CallId>> unanswered_;  // by group; empty unless it preserves order
  BatchId last_batch_ = 0;
  std::optional<Duration> typical_batch_time_;
  std::optional<std::string> unavailable_;
};

}  // namespace pyruntime
