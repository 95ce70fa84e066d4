// Load shedding. Before each batch, the queue scheduler drops the call at the head of its queue if
// that would miss its deadline, so that an overloaded model spends its time on useful answers.
//
// The head is too late if it has less time left than the quickest of the last 8 batches took. It is
// also too late if a typical batch would leave it under a third of its time, and its priority level
// has more calls than can be answered in time. Where the model's costs are known, the estimate for
// the head's own batch is used, so that a short text is not judged by the times of long ones.
//
// A call is dropped only if another takes its place in the batch. So however wrong the estimates of
// the batch time are, the model keeps working, and corrects them.
#include "base/text.h"
#include "scheduler/queue_scheduler.h"

namespace pyruntime {

bool QueueScheduler::drop_late_head(const Instance& instance, std::size_t calls_per_batch) {
  const Call& head = *queue_.begin()->second;
  // A call that found the instance idle always runs. A stream is useful long before it ends.
  if (head.request.due == never || head.arrived >= instance.busy_since ||
      signature().is_decoupled || !is_head_too_late(calls_per_batch)) {
    return false;
  }
  std::string why = text("model '", name(), "' is too busy to answer before the deadline");
  respond_out_of_order(entries_.at(queue_.pop().id),
                       {.status = {Code::deadline_exceeded, std::move(why)}, .is_too_late = true});
  return true;
}

bool QueueScheduler::is_head_too_late(std::size_t calls_per_batch) const {
  const Instant now = core().now();
  const auto& [position, head] = *queue_.begin();
  const Instant due = head->request.due;
  if (queue_.size() <= calls_per_batch) return false;
  const Duration batch = batch_times_.median();
  Duration own = batch;
  if (costs_.is_known() && planner_.size().rows != 0) {
    constexpr double longest = 1e18;  // a Duration holds it
    own = Duration(static_cast<std::int64_t>(std::min(costs_.time(planner_.size()), longest)));
  }
  if (due - now < std::min(own, batch_times_.least())) return true;

  // If only hopeless calls were dropped, each call would run with no time to spare, and any delay
  // on the way back would make it late.
  if (due - now >= own + (due - head->arrived) / 3) return false;
  const auto rounds = static_cast<std::int64_t>(queue_.size_at(position.level) /
                                                (calls_per_batch * instances_.size()));
  const Instant last_due = queue_.last_at(position.level).request.due;
  return last_due > due && last_due - now < batch * rounds;
}

}  // namespace pyruntime
