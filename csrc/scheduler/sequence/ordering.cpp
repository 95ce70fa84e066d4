// A stream may outlast its batch, and so overlap the next step's. With `preserve_ordering`, a
// response waits for the last one of each earlier step of its sequence. The steps themselves do not
// wait.
#include "scheduler/sequence/sequence_scheduler.h"

namespace pyruntime {

void SequenceScheduler::respond_in_order(QueueEntry& entry, Response response) {
  if (!options_.preserves_order) return respond(entry, std::move(response));
  Call& call = *entry.call;
  const SequenceId id = call.request.context->sequence_id;
  if (call.request.blocks_worker) {  // an earlier step may need a later call of that same worker's
    if (response.is_final) unanswered_.erase({id, call.id});
    respond(entry, std::move(response));
  } else {
    entry.held.push_back(std::move(response));
    // Blocking this sender could block the earlier step that it waits for.
    if (unanswered_.lower_bound({id, 0})->second != call.id) update_flow_control(call);
  }
  release_held(id);
}

// The scheduler's own refusals do not wait their turn.
void SequenceScheduler::fail(QueueEntry& entry, Code code, std::string message) {
  const SequenceId id = entry.call->request.context->sequence_id;
  unanswered_.erase({id, entry.call->id});
  for (Response& response : std::exchange(entry.held, {})) respond(entry, std::move(response));
  Scheduler::fail(entry, code, std::move(message));
  release_held(id);
}

void SequenceScheduler::release_held(const SequenceId& id) {
  auto next = unanswered_.lower_bound({id, 0});
  for (; next != unanswered_.end() && next->first == id; next = unanswered_.erase(next)) {
    QueueEntry& oldest = entries_.at(next->second);
    const bool has_ended = !oldest.held.empty() && oldest.held.back().is_final;
    for (Response& response : std::exchange(oldest.held, {})) respond(oldest, std::move(response));
    if (!has_ended) return;
  }
}

}  // namespace pyruntime
