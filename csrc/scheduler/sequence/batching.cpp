// How an instance's ready steps make a batch: the oldest strategy, and the direct one.
#include <algorithm>

#include "core/connection_quota.h"
#include "scheduler/dynamic_batcher.h"
#include "scheduler/sequence/controls.h"
#include "scheduler/sequence/sequence_scheduler.h"

namespace pyruntime {

void SequenceScheduler::on_instance_added(Instance& instance) {
  lanes_.emplace_back(instance, options_.slots);
  fill_slots();
}

void SequenceScheduler::dispatch() {
  while (is_abandoned_ && !backlog_.empty() && !idle_.empty()) {
    evict(*idle_.front(), "its model was unloaded");
  }
  break_deadlock();
  release_throttled();
  for (Lane& lane : lanes_) {
    lane.delay.clear();
    while (!lane.ready.empty() && takes_batch(*lane.instance) &&
           (options_.is_direct ? offer_direct(lane) : offer_oldest(lane))) {
    }
    if (signature().is_decoupled) unblock_senders(*lane.instance, lane.ready);
  }
}

void SequenceScheduler::release_throttled() {
  const auto take = [this](Call& call) {
    owners_.at(call.id)->lane->ready.insert(entries_.at(call.id).place, call);
  };
  // One that stays keeps its slot, which another client may be waiting for. The backlog may be
  // long, and a stall is judged by the second, so it is not searched at every dispatch.
  const bool is_search_due = !backlog_.empty() && core().now() >= next_backlog_search_;
  if (is_search_due) next_backlog_search_ = core().now() + std::chrono::milliseconds(100);
  const auto keep = [&](const Call& call) {
    ConnectionQuota* connection = is_search_due ? connection_of(call) : nullptr;
    if (connection == nullptr) return;
    const auto is_others = [&](const auto& entry) {
      return connection_of(*entries_.at(entry.first).call) != connection;
    };
    if (std::ranges::any_of(backlog_, is_others)) connection->report_in_the_way();
  };
  throttled_.release(take, keep);
}

// Each of these two says whether it offered a batch. One goes ahead only if waiting cannot improve
// it.
bool SequenceScheduler::offer_oldest(Lane& lane) {
  const BatchPlan plan = plan_batch(lane.ready, lent_signature_, batching_, core().now());
  wait_until(lane, plan.retry);
  if (plan.calls == 0 || !(plan.is_full || lane.instance->batches.empty())) return false;
  batch_.clear();
  while (batch_.size() < plan.calls) {
    leave_for_batch(*batch_.emplace_back(lane.ready.begin()->second));
  }
  offer(*lane.instance, batch_);
  return true;
}

bool SequenceScheduler::offer_direct(Lane& lane) {
  const bool has_all = lane.ready.size() + lane.offered == lane.slots.taken();
  if (!has_all && !lane.instance->batches.empty()) return false;
  const float utilization =
      static_cast<float>(lane.ready.size()) / static_cast<float>(options_.slots);
  if (utilization < options_.min_utilization) {
    Instant oldest = never;
    for (const auto& [place, call] : lane.ready) oldest = std::min(oldest, call->arrived);
    const Instant due = after(oldest, microseconds(options_.max_delay_us));
    if (core().now() < due) {
      wait_until(lane, due);
      return false;
    }
  }

  // The step that has waited longest sets the shapes, so that no slot starves.
  const Request& first = lane.ready.begin()->second->request;
  batch_.clear();
  for (auto next = lane.ready.begin(); next != lane.ready.end();) {
    Call& call = *(next++)->second;
    if (&call.request != &first &&
        !can_share_batch(first.inputs, call.request.inputs, lent_signature_)) {
      continue;
    }
    const std::uint32_t slot = leave_for_batch(call).slot;
    if (slot >= batch_.size()) batch_.resize(slot + 1);
    batch_[slot] = &call;
  }
  add_fillers(first);
  offer(*lane.instance, batch_);
  fillers_.clear();
  return true;
}

void SequenceScheduler::add_fillers(const Request& like) {
  for (Call*& place : batch_) {
    if (place != nullptr) continue;
    place = &fillers_.emplace_back();
    place->id = next_filler_++;
    if (fillers_.size() == 1) {
      place->request = filler_like(like, options_.controls, signature().batches());
      continue;
    }
    const Request& twin = fillers_.front().request;
    place->request.context = twin.context;
    for (const Tensor& input : twin.inputs) place->request.inputs.push_back(input.share());
  }
}

void SequenceScheduler::wait_until(Lane& lane, Instant due) {
  lane.delay.set(core().timers(), due, [this] { core().wake(*this); });
}

SequenceScheduler::Sequence& SequenceScheduler::leave_for_batch(const Call& call) {
  Sequence& sequence = *owners_.at(call.id);
  leave_line(sequence);
  sequence.phase = Phase::offered;
  ++sequence.lane->offered;
  return sequence;
}

void SequenceScheduler::restore(QueueEntry& entry, Instance&) {
  Sequence& sequence = *owners_.at(entry.call->id);
  leave_line(sequence);
  sequence.phase = Phase::ready;
  sequence.lane->ready.insert(entry.place, *entry.call);
}

bool SequenceScheduler::waits_in_vain(const QueueEntry& entry, DeadlockSearch& search) const {
  const auto owner = owners_.find(entry.call->id);
  if (owner == owners_.end()) return false;
  const Sequence& sequence = *owner->second;
  const bool is_between_rounds = entry.is_rescheduled && sequence.phase == Phase::ready;
  if (entry.instance != nullptr && !is_between_rounds) return false;
  return sequence.lane != nullptr ? is_blocked(*sequence.lane->instance, search)
                                  : are_all_blocked(search);
}

}  // namespace pyruntime
