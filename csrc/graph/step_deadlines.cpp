#include "graph/step_deadlines.h"

#include "graph/topology.h"

namespace pyruntime {

StepDeadlines::StepDeadlines(const Graph& graph)
    : graph_(graph),
      is_needed_(awaited_nodes(graph, Awaited::surely)),
      times_(graph.nodes().size()) {
  recompute();
}

void StepDeadlines::record(NodeIndex node, Duration took) {
  times_[node].add(took);
  if (++since_recompute_ == graph_.edges().size())
    recompute();  // so a step pays for about one edge
}

void StepDeadlines::recompute() {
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

}  // namespace pyruntime
