// Derives each step's deadline from the graph's, by subtracting the recent times of the steps that
// must follow it. The execution puts it in `Request::due`, for the model's load shedding.
#pragma once

#include <vector>

#include "graph/graph.h"
#include "scheduler/recent_times.h"

namespace pyruntime {

class StepDeadlines {
 public:
  explicit StepDeadlines(const Graph& graph);

  // Never, for a step without which the graph might still answer in time.
  Instant due_at(NodeIndex step, Instant due) const {
    if (due == never || !is_needed_[step] || time_after_[step] == Duration::max()) return never;
    return due - time_after_[step];
  }
  // Records the time of a call or a callback that has succeeded.
  void record(NodeIndex node, Duration took);

 private:
  void recompute();

  const Graph& graph_;
  std::vector<bool> is_needed_;
  std::vector<RecentTimes> times_;
  std::vector<Duration> time_after_;  // by the quickest way to an output, if there is one
  std::size_t since_recompute_ = 0;
};

}  // namespace pyruntime
