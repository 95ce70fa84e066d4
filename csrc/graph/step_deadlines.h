// Derives each step's deadline from the graph's, by subtracting the recent times of the steps that
// must follow it. The execution puts it in `Request::due`, for the model's load shedding.
#pragma once

#include "graph/graph.h"
#include "scheduler/recent_times.h"

namespace pyruntime {

class StepDeadlines {
 public:
  explicit StepDeadlines(const Graph& graph)
      : graph_(graph),
        is_needed_(awaited_nodes(graph, Awaited::surely)),
        times_(graph.nodes().size()) {
    recompute();
  }

  // Never, for a step without which the graph might still answer in time.
  Instant due_at(NodeIndex step, Instant due) const {
    if (due == never || !is_needed_[step] || time_after_[step] == Duration::max()) return never;
    return due - time_after_[step];
  }

  // Records the time of a call or a callback that has succeeded.
  void record(NodeIndex node, Duration took) {
    times_[node].add(took);
    // So each step pays for about one edge.
    if (++since_recompute_ == graph_.edges().size()) recompute();
  }

 private:
  void recompute() {
    since_recompute_ = 0;
    const std::vector<Node>& nodes = graph_.nodes();
    time_after_.assign(nodes.size(), Duration::max());
    // Most edges lead to a later node, so the first pass from the end finds nearly all the times.
    for (bool has_changed = true; std::exchange(has_changed, false);) {
      for (std::size_t index = nodes.size(); index-- != 0;) {
        if (nodes[index].is<OutputNode>()) time_after_[index] = {};
        if (time_after_[index] == Duration::max()) continue;
        const Duration from_start = times_[index].least() + time_after_[index];
        for (const EdgeIndex incoming : nodes[index].incoming) {
          const Edge& edge = graph_.edges()[incoming];
          if (edge.only == Only::failure || time_after_[edge.source] <= from_start) continue;
          time_after_[edge.source] = from_start;
          has_changed = true;
        }
      }
    }
  }

  const Graph& graph_;
  std::vector<bool> is_needed_;
  std::vector<RecentTimes> times_;
  std::vector<Duration> time_after_;  // by the quickest way to an output, if there is one
  std::size_t since_recompute_ = 0;
};

}  // namespace pyruntime
