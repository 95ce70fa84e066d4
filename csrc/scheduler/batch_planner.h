// Chooses the calls of a queue scheduler's next batch, by their lengths and by measured cost.
//
// 1. The head of the queue is always in the batch, so no call starves.
// 2. Others are tried in order, until one is left out. If the model pads, they are tried by how
//    near their length is to the head's, and any may be passed over, though never for a call of
//    lower priority, nor with `preserve_ordering`.
// 3. All the padding in a batch must cost well under what one more run would.
// 4. A call joins only if it saves a fair part of the batch's time, since it delays the others.
// 5. Idle instances get equal shares of the queue, as long as each share outweighs a run's own
// cost.
//
// Rules 4 and 5 apply once costs are known, and not to a model that sets a delay or preferred
// sizes. scheduler/dynamic_batcher.h says which calls can be joined at all, and when the batch
// leaves.
#pragma once

#include "scheduler/batch_costs.h"
#include "scheduler/dynamic_batcher.h"

namespace pyruntime {

class BatchPlanner {
 public:
  // All three outlive it.
  BatchPlanner(const Signature& signature, const SchedulerOptions& options, BatchCosts& costs);

  // The queue is not empty. Leaves the batch's calls in `batch`, the head first.
  BatchPlan plan(const RequestQueue& queue, std::size_t idle_instances, Instant now,
                 std::vector<Call*>& batch);

  // The size of the last plan's batch. It has no rows if nothing else was waiting. Such a batch is
  // not measured: it may run with cold caches, or on more threads than one that has rivals.
  const BatchSize& size() const { return size_; }
  // Called when the last plan is carried out.
  void on_offered() {
    if (is_trial_) costs_.on_trial();
  }

 private:
  struct Candidate {
    QueuePosition position;
    Call* call;
    BatchSize size;
    bool may_pad;
  };

  Candidate candidate(QueuePosition position, Call& call) const;
  BatchSize joined(const BatchSize& batch, const BatchSize& call) const;
  double fair_share(const RequestQueue& queue, std::size_t idle_instances) const;
  void choose_in_order(const RequestQueue& queue);
  void choose_by_length(const RequestQueue& queue);
  bool try_add(const Candidate& next);
  bool fits(const Candidate& next, const BatchSize& after) const;
  bool pays(const BatchSize& call, const BatchSize& after) const;

  const Signature& signature_;
  const SchedulerOptions& options_;
  BatchCosts& costs_;
  bool pads_;
  bool sizes_by_cost_;

  // Of the plan being made.
  std::vector<Candidate> chosen_;
  std::vector<Candidate> window_;
  BatchSize size_;
  double unpadded_ = 0;  // the elements that the chosen calls brought
  double share_ = 0;     // the most of those for one instance
  bool is_trial_ = false;
};

}  // namespace pyruntime
