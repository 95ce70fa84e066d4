// The sequence batcher.
//
// 1. A sequence owns one slot of one instance. It waits for it in the backlog, in order of arrival.
// 2. Its requests are *steps*, of which only the first is ever under way. The next begins once that
//    one's batch has ended, and with implicit state once it has been answered too.
// 3. A step that is dropped (cancelled, timed out, or lost with its worker) takes the rest of its
//    sequence with it, up to the next START, so the model never sees a sequence with a gap.
// 4. Only `release` frees a slot, and only while no step is under way.
// 5. An id that is used again queues behind its earlier use, so a model never has it twice.
//
// No event looks at more than the sequences that it concerns, but for the loss of a worker.
#pragma once

#include <unordered_map>

#include "scheduler/options.h"
#include "scheduler/scheduler.h"
#include "scheduler/sequence/idle_list.h"
#include "scheduler/sequence/options.h"
#include "scheduler/sequence/slots.h"
#include "scheduler/sequence/state.h"
#include "scheduler/sequence/termination_reasons.h"

namespace pyruntime {

class SequenceScheduler final : public Scheduler {
 public:
  SequenceScheduler(Core& core, std::string name, std::int64_t version, Signature signature,
                    SequenceOptions options);

  std::size_t waiting() const override;
  std::size_t backlog() const override { return is_abandoned_ ? 0 : sequences_.size(); }
  bool is_stateful() const override { return true; }
  bool holds(const SequenceId& id) const override;
  void abandon(const SequenceId& id) override;
  void abandon_all() override;

 private:
  // What an instance has of sequences.
  struct Lane {
    Lane(Instance& of, std::uint32_t count) : instance(&of), slots(count) {}

    Instance* instance;
    Slots slots;
    Queue ready;              // first steps that are in no batch
    std::size_t offered = 0;  // and those that are
    Timer delay;
  };

  struct Step {
    CallId call;
    QueueEntry* entry;    // null once it has been answered
    std::size_t inputs;   // how many of the request's are the caller's own
    std::size_t outputs;  // likewise
    bool is_start;
    bool is_last;  // it has END, or what followed it was dropped
  };
  using Steps = std::list<Step>;

  enum class Phase : std::uint8_t {
    none,       // it is changing, or has only streams open
    backlog,    // for a slot
    idle,       // it has no step
    ready,      // its first step is in its lane's queue or set aside,
    offered,    // in a batch,
    answering,  // or has outlasted its batch
  };

  struct Sequence {
    Sequence(SequenceId own, std::pmr::memory_resource& memory)
        : id(std::move(own)), state(memory) {}

    SequenceId id;
    Steps steps{};
    Phase phase = Phase::none;
    bool is_open = false;     // a request without START may join it
    bool must_start = false;  // its START failed, so the model may not have seen one
    Lane* lane = nullptr;     // null while it has no slot
    std::uint32_t slot = 0;
    State state;
    std::vector<CallId> streams{};  // earlier steps that are still answering
    Instant idle_since{};
    IdleList<Sequence>::Links idle_links{};
  };

  // sequence_scheduler.cpp: a sequence's life.
  void enqueue(QueueEntry& entry) override;
  void answer(QueueEntry& entry, Response response) override;
  void on_batch_end(Instance& instance, const Batch& batch,
                    std::span<const CallId> rescheduled) override;
  bool reschedules() const override { return options_.is_iterative; }
  void make_up_id(Request& request);
  std::optional<std::string> refusal(const Call& call) const;
  void advance(Sequence& sequence);
  void fill_slots();
  void begin_step(Sequence& sequence);
  void take_state(Sequence& sequence, Response& response);
  void end_step(Sequence& sequence);
  void end_stream(Sequence& sequence, CallId call);
  void leave_line(Sequence& sequence);
  void release(Sequence& sequence);

  // endings.cpp: how a sequence ends without END.
  void cancel(Call& call) override;
  void refuse(QueueEntry& entry, Code code, std::string message) override;
  void on_instance_lost(Instance& instance, const std::string& cause) override;
  bool needs_state_of(const QueueEntry& entry, const Instance& instance) const override;
  void time_out(CallId call);
  void watch_idle();
  void drop(Sequence& sequence, Steps::iterator step, Code code, const std::string& why);
  void break_off(Sequence& sequence, Steps::iterator from, Code code, const std::string& why);
  void evict(Sequence& sequence, const std::string& why);

  // ordering.cpp: `preserve_ordering`.
  void respond_in_order(QueueEntry& entry, Response response);
  void fail(QueueEntry& entry, Code code, std::string message) override;
  void release_held(const SequenceId& id);

  // batches.cpp: the two strategies.
  void dispatch() override;
  void restore(QueueEntry& entry, Instance& instance) override;
  bool waits_in_vain(const QueueEntry& entry, DeadlockSearch& search) const override;
  void on_instance_added(Instance& instance) override;
  void release_throttled();
  bool offer_oldest(Lane& lane);
  bool offer_direct(Lane& lane);
  void wait_until(Lane& lane, Instant due);
  void add_fillers(const Request& like);
  Sequence& leave_for_batch(const Call& call);

  SequenceOptions options_;
  SchedulerOptions batching_;  // of the oldest strategy
  Signature lent_signature_;   // with the controls and the states among its inputs
  std::list<Lane> lanes_;
  // What outlasts a request is kept apart. On the heap it would leave holes between sequences, and
  // with many open, each request's own records would be spread over those, out of the cache.
  std::pmr::unsynchronized_pool_resource lasting_;
  std::pmr::unordered_map<SequenceId, Sequence> sequences_{&lasting_};
  std::unordered_map<CallId, Sequence*> owners_;        // of steps and streams
  std::map<CallId, Sequence*> backlog_;                 // by first step
  IdleList<Sequence> idle_;                             // the longest idle first
  std::set<std::pair<SequenceId, CallId>> unanswered_;  // only to preserve order
  Timer idle_timer_;
  Instant next_backlog_search_;  // for a client that a stalled one keeps from a slot
  std::shared_ptr<TerminationReasons>
      termination_reasons_;   // shared with the version that this one replaces
  std::vector<Call*> batch_;  // the one being offered
  std::deque<Call> fillers_;  // of that batch
  std::uint64_t last_turn_ = 0;
  std::uint64_t made_up_ids_ = 0;
  CallId next_filler_ = first_filler;
  bool is_abandoned_ = false;
};

}  // namespace pyruntime
