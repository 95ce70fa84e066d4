// Keeps a client that does not read its stream from blocking an instance that others need.
//
// A decoupled model that sends from `execute` blocks while its call is paused. If other clients
// wait for that instance, the sender gets more credit, up to the connection's quota. Past that, the
// connection is reported, and the frontend drops it if it has stalled.

#include "core/connection_quota.h"
#include "scheduler/scheduler.h"

namespace pyruntime {

ConnectionQuota* Scheduler::connection_of(const Call& call) const {
  const Call* root = &call;
  while (root != nullptr && root->request.parent != 0) root = core().find(root->request.parent);
  return root != nullptr && root->request.throttle ? root->request.throttle->connection() : nullptr;
}

bool Scheduler::do_others_wait(const Instance& instance, const RequestQueue& waiting,
                               const ConnectionQuota* connection) {
  const auto is_other_client = [&](const Call* call) { return connection_of(*call) != connection; };
  for (const Batch& batch : instance.batches) {
    for (const CallId call : batch.calls) {
      const QueueEntry* entry = entry_at(instance, call);
      if (entry != nullptr && is_other_client(entry->call)) return true;
    }
  }
  return std::ranges::any_of(waiting,
                             [&](const auto& entry) { return is_other_client(entry.second); });
}

void Scheduler::unblock_senders(Instance& instance, const RequestQueue& waiting) {
  if (instance.batches.empty()) return;
  for (const CallId call : instance.batches.front().calls) {
    QueueEntry* entry = entry_at(instance, call);
    if (entry == nullptr || !entry->call->is_paused || entry->uncredited < stream_credit / 2) {
      continue;
    }
    ConnectionQuota* connection = connection_of(*entry->call);
    if (connection == nullptr || !do_others_wait(instance, waiting, connection)) continue;
    // A step's responses might pile up at the next step instead.
    if (connection->lets_stream_run_ahead() && entry->call->request.parent == 0) {
      instance.worker->credit(call, std::exchange(entry->uncredited, 0));
    } else {
      connection->report_blocking_others();
      throttled_.recheck_soon();
    }
  }
}

}  // namespace pyruntime
