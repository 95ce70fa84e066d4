// Ends sequences that get no END: after a cancel, a timeout, the loss of their worker, or a reload.

#include "base/text.h"
#include "scheduler/sequence/sequence_scheduler.h"

namespace pyruntime {

void SequenceScheduler::cancel(Call& call) {
  const QueueEntry& entry = entries_.at(call.id);
  if (!entry.held.empty() && entry.held.back().is_final) return;
  const auto owner = sequence_of_call_.find(call.id);
  if (owner == sequence_of_call_.end() ||
      std::ranges::count(owner->second->streams, call.id) != 0) {
    return entry.instance->worker->cancel(call.id);
  }
  Sequence& sequence = *owner->second;
  const auto step = std::ranges::find(sequence.steps, call.id, &Step::call);
  const std::string why = "one of its requests was cancelled";
  if (entry.instance != nullptr && !entry.is_rescheduled) recall(*entry.instance);
  core().wake(*this);
  if (entry.instance == nullptr) return drop(sequence, step, Code::cancelled, why);
  // The model has it, and may stop halfway.
  entry.instance->worker->cancel(call.id);
  terminate_from(sequence, std::next(step), Code::cancelled, why);
}

void SequenceScheduler::refuse(QueueEntry& entry, Code code, std::string message) {
  const CallId call = entry.call->id;
  Sequence& sequence = *sequence_of_call_.at(call);
  drop(sequence, std::ranges::find(sequence.steps, call, &Step::call), code, message);
}

// A request's timeout limits only the wait for a slot, so the whole sequence is still to run.
void SequenceScheduler::time_out(CallId call) {
  const auto owner = sequence_of_call_.find(call);
  if (owner == sequence_of_call_.end() || owner->second->phase != Phase::backlog) return;
  Sequence& sequence = *owner->second;
  auto step = std::ranges::find(sequence.steps, call, &Step::call);
  while (!step->is_start) --step;
  drop(sequence, step, Code::unavailable,
       "the timeout of the corresponding sequence has been expired while it waited for a slot");
}

// One timer serves all, since they expire in the order in which they fell idle. It is left alone
// when a sequence wakes, so it may find nothing to do.
void SequenceScheduler::set_idle_timer() {
  const auto due = [this] {
    return idle_.empty() ? never
                         : after(idle_.front()->idle_since, microseconds(options_.max_idle_us));
  };
  idle_timer_.set(core().timers(), due(), [this, due] {
    while (due() <= core().now()) {
      evict(*idle_.front(),
            text("it timed out after max_sequence_idle_microseconds, ", options_.max_idle_us));
    }
    set_idle_timer();
  });
}

bool SequenceScheduler::needs_state_of(const QueueEntry& entry, const Instance& instance) const {
  const auto owner = sequence_of_call_.find(entry.call->id);
  if (owner == sequence_of_call_.end()) return false;
  const Sequence& sequence = *owner->second;
  // If the first step is a START, it is either claimed, and counted as such, or can run elsewhere.
  return sequence.batcher != nullptr && sequence.batcher->instance == &instance &&
         !sequence.steps.empty() && !sequence.steps.front().is_start;
}

void SequenceScheduler::on_instance_lost(Instance& instance, const std::string& cause) {
  // Take the instance out of the list first, so that it is given no more sequences.
  std::list<InstanceBatcher> lost;
  lost.splice(lost.end(), batchers_,
              std::ranges::find(batchers_, &instance, &InstanceBatcher::instance));
  std::vector<std::pair<std::uint32_t, Sequence*>> held;
  for (auto& [id, sequence] : sequences_) {
    if (sequence.batcher == &lost.front()) held.emplace_back(sequence.slot, &sequence);
  }
  std::ranges::sort(held);

  const std::string why = text("its worker died, and its state is lost: the worker ", cause);
  for (const auto& [slot, sequence] : held) {
    // A START that the worker had not claimed has lost nothing, and waits for another slot.
    const auto first = sequence->steps.begin();
    if (first != sequence->steps.end() &&
        (first->entry == nullptr || first->entry->instance != nullptr)) {
      drop(*sequence, first, Code::internal, why);
    } else {
      terminate_from(*sequence, first, Code::internal, why);
    }
  }
}

// After a reload a START follows at once, so nobody is told this reason.
void SequenceScheduler::abandon(const SequenceId& id) {
  if (!holds(id)) return;
  evict(sequences_.at(id),
        "one of its requests was refused, or failed or was cancelled on its way to this model");
}

// Ends the sequence after the steps that it already has.
void SequenceScheduler::evict(Sequence& sequence, const std::string& why) {
  terminate_from(sequence, sequence.steps.end(), Code::ok, why);
}

// As `terminate_from`, but `step` goes even if it is a START.
void SequenceScheduler::drop(Sequence& sequence, Steps::iterator step, Code code,
                             const std::string& why) {
  step->is_start = false;
  terminate_from(sequence, step, code, why);
}

// Ends the sequence before `from`, and fails the steps from there up to the next START. No living
// worker has any of them. It may destroy the sequence.
void SequenceScheduler::terminate_from(Sequence& sequence, Steps::iterator from, Code code,
                                       const std::string& why) {
  const bool is_at_once = from == sequence.steps.begin();
  if (is_at_once) {
    clear_phase(sequence);
  } else {
    std::prev(from)->is_last = true;
  }
  for (; from != sequence.steps.end() && !from->is_start; from = sequence.steps.erase(from)) {
    sequence_of_call_.erase(from->call);
    if (from->entry == nullptr) continue;
    fail(*from->entry, code,
         text("sequence ", sequence_text(sequence.id), " of model '", name(),
              "' has ended, because ", why));
  }
  if (from == sequence.steps.end() && std::exchange(sequence.is_open, false)) {
    termination_reasons_->record(sequence.id, why);
  }
  if (!is_at_once) return;
  release_slot(sequence);
  advance(sequence);
}

}  // namespace pyruntime
