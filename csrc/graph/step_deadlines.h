// When each step of a graph must have answered, for the graph to answer by a given time.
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
  // A call or a host has succeeded.
  void record(NodeIndex node, Duration took);

 private:
  void revise();

  const Graph& graph_;
  std::vector<bool> is_needed_;
  std::vector<RecentTimes> times_;
  std::vector<Duration> time_after_;  // by the quickest way to an output, if there is one
  std::size_t unrevised_ = 0;
};

}  // namespace pyruntime
