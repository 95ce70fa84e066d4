// Forms an instance's next batch from the sequences' ready steps, by the Oldest or Direct strategy.

#include "core/connection_quota.h"
#include "scheduler/sequence/sequence_scheduler.h"

namespace pyruntime {

void SequenceScheduler::on_instance_added(Instance& instance) {
  batchers_.emplace_back(instance, options_.slots);
  fill_slots();
}

void SequenceScheduler::dispatch() {
  while (is_abandoned_ && !backlog_.empty() && !idle_.empty()) {
    evict(*idle_.front(), "its model was unloaded");
  }
  break_deadlock();
  release_throttled();
  for (InstanceBatcher& batcher : batchers_) {
    batcher.delay.clear();
    while (!batcher.ready.empty() && can_take_batch(*batcher.instance) &&
           (options_.is_direct ? offer_direct(batcher) : offer_oldest(batcher))) {
    }
    if (signature().is_decoupled) unblock_senders(*batcher.instance, batcher.ready);
  }
}

void SequenceScheduler::release_throttled() {
  const auto take = [this](Call& call) {
    sequence_of_call_.at(call.id)->batcher->ready.insert(entries_.at(call.id).position, call);
  };
  // A throttled sequence keeps its slot, which another client may be waiting for. The backlog may
  // be long, and a stall takes a second to detect, so it is not searched at every dispatch.
  const bool is_search_due = !backlog_.empty() && core().now() >= next_backlog_search_;
  if (is_search_due) next_backlog_search_ = core().now() + std::chrono::milliseconds(100);
  const auto keep = [&](const Call& call) {
    ConnectionQuota* connection = is_search_due ? connection_of(call) : nullptr;
    if (connection == nullptr) return;
    const auto is_other_client = [&](const auto& entry) {
      return connection_of(*entries_.at(entry.first).call) != connection;
    };
    if (std::ranges::any_of(backlog_, is_other_client)) connection->report_blocking_others();
  };
  throttled_.release(take, keep);
}

// Each strategy returns whether it offered a batch. A busy instance is offered one only if waiting
// could not improve it.
bool SequenceScheduler::offer_oldest(InstanceBatcher& batcher) {
  BatchBuilder run(full_signature_, batching_.has_dynamic_batching);
  batch_.clear();
  for (const auto& [position, call] : batcher.ready) {
    if (!run.try_add(call->request.inputs, call->rows)) break;
    batch_.push_back(call);
  }
  const bool is_closed = batch_.size() < batcher.ready.size();
  const BatchPlan plan = plan_batch(batch_, is_closed, full_signature_, batching_, core().now());
  batcher.delay.set(core().timers(), plan.retry, [this] { core().wake(*this); });
  if (plan.calls == 0 || !(plan.is_full || batcher.instance->batches.empty())) return false;
  batch_.resize(plan.calls);
  for (const Call* call : batch_) mark_offered(*call);
  offer(*batcher.instance, batch_);
  return true;
}

bool SequenceScheduler::offer_direct(InstanceBatcher& batcher) {
  const bool has_all = batcher.ready.size() + batcher.offered == batcher.slots.taken();
  if (!has_all && !batcher.instance->batches.empty()) return false;
  const float utilization =
      static_cast<float>(batcher.ready.size()) / static_cast<float>(options_.slots);
  if (utilization < options_.min_utilization) {
    Instant oldest = never;
    for (const auto& [position, call] : batcher.ready) oldest = std::min(oldest, call->arrived);
    const Instant due = after(oldest, microseconds(options_.max_delay_us));
    if (core().now() < due) {
      batcher.delay.set(core().timers(), due, [this] { core().wake(*this); });
      return false;
    }
  }

  // The step that has waited longest sets the shapes, so that no slot starves.
  const Request& first = batcher.ready.begin()->second->request;
  batch_.clear();
  for (auto next = batcher.ready.begin(); next != batcher.ready.end();) {
    Call& call = *(next++)->second;
    if (&call.request != &first &&
        !can_share_batch(first.inputs, call.request.inputs, full_signature_)) {
      continue;
    }
    const std::uint32_t slot = mark_offered(call).slot;
    if (slot >= batch_.size()) batch_.resize(slot + 1);
    batch_[slot] = &call;
  }
  add_fillers(first);
  offer(*batcher.instance, batch_);
  fillers_.clear();
  return true;
}

void SequenceScheduler::add_fillers(const Request& example) {
  for (Call*& slot : batch_) {
    if (slot != nullptr) continue;
    slot = &fillers_.emplace_back();
    slot->id = next_filler_++;
    if (fillers_.size() == 1) {
      slot->request = filler_like(example, options_.controls, signature().batches());
      continue;
    }
    const Request& twin = fillers_.front().request;
    slot->request.context = twin.context;
    slot->request.inputs = share_all(twin.inputs);
  }
}

SequenceScheduler::Sequence& SequenceScheduler::mark_offered(const Call& call) {
  Sequence& sequence = *sequence_of_call_.at(call.id);
  clear_phase(sequence);
  sequence.phase = Phase::offered;
  ++sequence.batcher->offered;
  return sequence;
}

void SequenceScheduler::restore(QueueEntry& entry) {
  Sequence& sequence = *sequence_of_call_.at(entry.call->id);
  clear_phase(sequence);
  sequence.phase = Phase::ready;
  sequence.batcher->ready.insert(entry.position, *entry.call);
}

bool SequenceScheduler::waits_for_blocked_instances(const QueueEntry& entry,
                                                    DeadlockSearch& search) const {
  const auto owner = sequence_of_call_.find(entry.call->id);
  if (owner == sequence_of_call_.end()) return false;
  const Sequence& sequence = *owner->second;
  const bool is_between_rounds = entry.is_rescheduled && sequence.phase == Phase::ready;
  if (entry.instance != nullptr && !is_between_rounds) return false;
  return sequence.batcher != nullptr ? is_blocked(*sequence.batcher->instance, search)
                                     : are_all_blocked(search);
}

}  // namespace pyruntime
