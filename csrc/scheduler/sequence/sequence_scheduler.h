// The scheduler of a model with `sequence_batching`. It sends all the requests of one sequence to
// the same instance, in order, and batches requests of different sequences together.
//
// 1. A sequence owns one slot of one instance. It waits for it in the backlog, in order of arrival.
// 2. Its requests are called steps here, and only the first is ever running. The next begins once
//    that one's batch has ended and, with implicit state, once it has been answered too.
// 3. If a step is dropped (cancelled, timed out, or lost with its worker), so are the steps after
//    it, up to the next START. So the model never sees a sequence with a gap.
// 4. Only `release_slot` frees a slot, and only while no step is running.
// 5. A reused id queues behind its earlier use, so a model never has the same id twice at once.
//
// Except for the loss of a worker, an event looks only at the sequences that it concerns.
#pragma once

#include "scheduler/dynamic_batcher.h"
#include "scheduler/scheduler.h"
#include "scheduler/sequence/controls.h"
#include "scheduler/sequence/implicit_state.h"
#include "scheduler/sequence/slots.h"

namespace pyruntime {

// A model's `sequence_batching` settings, already validated.
struct SequenceOptions {
  bool is_direct = true;      // a request's place in its batch is its sequence's slot
  std::uint32_t slots = 1;    // sequences that an instance has at a time
  float min_utilization = 0;  // direct: the share of slots that a batch waits for
  std::uint64_t max_delay_us = 0;
  std::vector<std::uint32_t> preferred_sizes{};  // oldest; empty: the maximum
  bool preserves_order = false;  // oldest: a step's responses wait for those of earlier steps
  std::uint64_t max_idle_us = 1'000'000;
  bool is_iterative = false;  // each request is a whole sequence, and may be rescheduled
  bool joins_states = true;   // the backend needs a batch's states to have one shape
  std::vector<Control> controls{};
  std::vector<StateSpec> states{};
};

class SequenceScheduler final : public Scheduler {
 public:
  SequenceScheduler(Core& core, std::string name, std::int64_t version, Signature signature,
                    SequenceOptions options);

  std::size_t waiting() const override;
  std::size_t backlog() const override { return is_abandoned_ ? 0 : sequences_.size(); }
  bool is_stateful() const override { return true; }
  bool holds(const SequenceId& id) const override;
  void abandon(const SequenceId& id) override;
  void abandon_all() override {
    is_abandoned_ = true;
    core().wake(*this);
  }

 private:
  // One instance's slots, and the steps that are ready to run on it.
  struct InstanceBatcher {
    InstanceBatcher(Instance& of, std::uint32_t count) : instance(&of), slots(count) {}

    Instance* instance;
    Slots slots;
    RequestQueue ready;       // first steps that are in no batch
    std::size_t offered = 0;  // and those that are
    Timer delay;
  };

  struct Step {
    CallId call;
    QueueEntry* entry;    // null once it has been answered
    std::size_t inputs;   // how many of the request's are the caller's own
    std::size_t outputs;  // and how many of its outputs
    bool is_start;
    bool is_last;  // it has END, or what followed it was dropped
  };
  using Steps = std::list<Step>;

  enum class Phase : std::uint8_t {
    none,       // it is between phases, or has only streams open
    backlog,    // it waits for a slot
    idle,       // it has no step
    ready,      // its first step is queued at its instance, or throttled
    offered,    // its first step is in a batch
    answering,  // that batch has ended, but the step has not been answered
  };

  struct Sequence {
    Sequence(SequenceId own, std::pmr::memory_resource& memory)
        : id(std::move(own)), state(memory) {}

    SequenceId id;
    Steps steps{};
    Phase phase = Phase::none;
    bool is_open = false;                // a request without START may join it
    bool must_start = false;             // its START failed, so the model may not have seen one
    InstanceBatcher* batcher = nullptr;  // null while it has no slot
    std::uint32_t slot = 0;
    ImplicitState state;
    std::vector<CallId> streams{};  // earlier steps that are still answering
    Instant idle_since{};
    IdleList<Sequence>::Links idle_links{};
  };

  // sequence_scheduler.cpp: a sequence's life.
  void enqueue(QueueEntry& entry) override;
  void answer(QueueEntry& entry, Response response) override;
  void on_batch_end(const Batch& batch, std::span<const CallId> rescheduled) override;
  bool reschedules() const override { return options_.is_iterative; }
  void generate_id(Request& request);
  std::optional<std::string> rejection_reason(const Call& call) const;
  void advance(Sequence& sequence);
  void fill_slots();
  void begin_step(Sequence& sequence);
  void take_state(Sequence& sequence, Response& response);
  void end_step(Sequence& sequence);
  void clear_phase(Sequence& sequence);
  void release_slot(Sequence& sequence);

  // termination.cpp: how a sequence ends without END.
  void cancel(Call& call) override;
  void refuse(QueueEntry& entry, Code code, std::string message) override;
  void on_instance_lost(Instance& instance, const std::string& cause) override;
  bool needs_state_of(const QueueEntry& entry, const Instance& instance) const override;
  void time_out(CallId call);
  void set_idle_timer();
  void drop(Sequence& sequence, Steps::iterator step, Code code, const std::string& why);
  void terminate_from(Sequence& sequence, Steps::iterator from, Code code, const std::string& why);
  void evict(Sequence& sequence, const std::string& why);

  // batching.cpp: the two strategies.
  void dispatch() override;
  void restore(QueueEntry& entry) override;
  bool waits_for_blocked_instances(const QueueEntry& entry, DeadlockSearch& search) const override;
  void on_instance_added(Instance& instance) override;
  void release_throttled();
  bool offer_oldest(InstanceBatcher& batcher);
  bool offer_direct(InstanceBatcher& batcher);
  void add_fillers(const Request& example);
  Sequence& mark_offered(const Call& call);

  SequenceOptions options_;
  SchedulerOptions batching_;  // of the oldest strategy
  Signature full_signature_;   // with the controls and the states among its inputs
  std::list<InstanceBatcher> batchers_;
  // Sequences have their own memory. On the general heap, long-lived sequences would leave holes
  // between them, and each request's short-lived objects would be scattered over those, missing the
  // cache.
  std::pmr::unsynchronized_pool_resource long_lived_memory_;
  std::pmr::unordered_map<SequenceId, Sequence> sequences_{&long_lived_memory_};
  std::unordered_map<CallId, Sequence*> sequence_of_call_;  // of steps and streams
  std::map<CallId, Sequence*> backlog_;                     // by first step
  IdleList<Sequence> idle_;                                 // the longest idle first
  Timer idle_timer_;
  Instant next_backlog_search_;  // for a client that a stalled one keeps from a slot
  std::shared_ptr<TerminationReasons> termination_reasons_;  // shared across reloads
  std::vector<Call*> batch_;                                 // the one being offered
  std::deque<Call> fillers_;                                 // of that batch
  std::uint64_t last_order_ = 0;
  std::uint64_t generated_ids_ = 0;
  CallId next_filler_ = first_filler;
  bool is_abandoned_ = false;
};

}  // namespace pyruntime
