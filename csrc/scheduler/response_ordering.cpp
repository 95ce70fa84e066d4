// A model's `preserve_ordering`: each response is held until all earlier calls have had their last.
// In a sequence model only the earlier calls of the same sequence count. Only the responses wait.
// The calls themselves still overlap, on several instances or as streams.
#include "scheduler/scheduler.h"

namespace pyruntime {

SequenceId Scheduler::ordering_group(const Call& call) const {
  return is_stateful() ? call.request.context->sequence_id : SequenceId{};
}

void Scheduler::add_to_ordering(const Call& call) {
  if (preserves_order_) unanswered_.emplace(ordering_group(call), call.id);
}

void Scheduler::remove_from_ordering(const Call& call) {
  if (!preserves_order_) return;
  const SequenceId group = ordering_group(call);
  unanswered_.erase({group, call.id});
  release_held(group);
}

void Scheduler::respond_in_order(QueueEntry& entry, Response&& response) {
  if (!preserves_order_) return respond(entry, std::move(response));
  Call& call = *entry.call;
  // An earlier call may need the very worker that waits for this response.
  if (call.request.blocks_worker) return respond_out_of_order(entry, std::move(response));
  const SequenceId group = ordering_group(call);
  entry.held.push_back(std::move(response));
  // A held stream gets credit, because blocking its sender could block the earlier call too.
  if (unanswered_.lower_bound({group, 0})->second != call.id) update_flow_control(call);
  release_held(group);
}

void Scheduler::respond_out_of_order(QueueEntry& entry, Response&& response) {
  const Call& call = *entry.call;  // which outlives the entry
  const bool is_final = response.is_final;
  for (Response& earlier : std::exchange(entry.held, {})) respond(entry, std::move(earlier));
  respond(entry, std::move(response));
  if (is_final) remove_from_ordering(call);
}

void Scheduler::release_held(const SequenceId& group) {
  auto next = unanswered_.lower_bound({group, 0});
  for (; next != unanswered_.end() && next->first == group; next = unanswered_.erase(next)) {
    QueueEntry& oldest = entries_.at(next->second);
    const bool has_ended = !oldest.held.empty() && oldest.held.back().is_final;
    for (Response& response : std::exchange(oldest.held, {})) respond(oldest, std::move(response));
    if (!has_ended) return;
  }
}

}  // namespace pyruntime
