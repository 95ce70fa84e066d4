// Works out which nodes of a graph execution can still run ("fire").
//
// An edge is skipped when its source finishes without giving it anything, or a join's window ends.
// GraphExecution then builds a Reachability, for two decisions: an outer join fires with what it
// has once nothing more can come, and the request fails at once, with the reason, if no output can
// fire.
//
// An edge is dead if it holds no packet and its source can emit no more. A node can fire unless all
// its incoming edges are dead or, for an inner join, any edge that it needs is.
#pragma once

#include "base/text.h"
#include "graph/joins.h"

namespace pyruntime {

class Reachability {
 public:
  // `may_emit` marks the nodes that are running, such as a step that awaits its model's response.
  // Those that they can lead to fire are added to it.
  Reachability(const Graph& graph, const Joins& joins, std::vector<bool> may_emit)
      : graph_(graph), joins_(joins), may_emit_(std::move(may_emit)) {
    std::vector<NodeIndex> to_visit(graph.nodes().size());
    for (NodeIndex index = 0; index < to_visit.size(); ++index) to_visit[index] = index;
    while (!to_visit.empty()) {
      const NodeIndex index = to_visit.back();
      to_visit.pop_back();
      const Node& node = graph.nodes()[index];
      if (may_emit_[index] || !may_fire(node)) continue;
      may_emit_[index] = true;
      for (const EdgeIndex edge : node.outgoing) to_visit.push_back(graph.edges()[edge].target);
    }
  }

  // Whether an output node may still get something other than a failure.
  bool may_answer() const {
    return std::ranges::any_of(graph_.outputs(),
                               [&](NodeIndex output) { return may_fire(graph_.nodes()[output]); });
  }

  // Whether any of the node's empty incoming edges may yet get a packet.
  bool may_get_more(const Node& node) const {
    return std::ranges::any_of(
        node.incoming, [&](EdgeIndex edge) { return !joins_.holds(edge) && may_deliver(edge); });
  }

  struct Cause {
    std::string step;  // empty if no step is to blame
    std::string text;
  };

  // Walks back from the outputs, along edges that will bring nothing, to the nearest skipped one.
  Cause why_no_answer() const {
    std::vector<NodeIndex> frontier = graph_.outputs();
    std::vector<bool> is_seen(graph_.nodes().size());
    bool has_dead_edge = false;
    for (std::size_t next = 0; next < frontier.size(); ++next) {
      for (const EdgeIndex index : graph_.nodes()[frontier[next]].incoming) {
        const Edge& edge = graph_.edges()[index];
        if (edge.only == Only::failure || !is_dead(index)) continue;
        has_dead_edge = true;
        if (joins_.skip_reason(index) != SkipReason::none) return describe(index);
        if (!is_seen[edge.source]) frontier.push_back(edge.source);
        is_seen[edge.source] = true;
      }
    }
    return {{}, has_dead_edge ? "no step is left that could produce it" : "it names no step"};
  }

 private:
  bool may_deliver(EdgeIndex edge) const {
    const Edge& info = graph_.edges()[edge];
    return may_emit_[info.source] &&
           (info.only != Only::failure || !graph_.nodes()[info.target].is<OutputNode>());
  }

  bool is_dead(EdgeIndex edge) const { return !joins_.holds(edge) && !may_deliver(edge); }

  bool may_fire(const Node& node) const {
    const auto is_dead = [&](EdgeIndex edge) { return this->is_dead(edge); };
    if (std::ranges::all_of(node.incoming, is_dead)) return false;
    return node.join != Join::inner || std::ranges::none_of(node.incoming, [&](EdgeIndex edge) {
             return joins_.is_needed(edge) && is_dead(edge);
           });
  }

  Cause describe(EdgeIndex index) const {
    const Edge& edge = graph_.edges()[index];
    const Node& source = graph_.nodes()[edge.source];
    const Node& target = graph_.nodes()[edge.target];
    switch (joins_.skip_reason(index)) {
      case SkipReason::window_expired:
        return {target.label,
                text(title(target), " went quiet: its join window of ", target.window_us / 1000,
                     " ms ended before all its sources came")};
      case SkipReason::no_tensor:
        return {source.label,
                text(title(source), source.is<InputNode>() ? " has" : " went quiet: it gave",
                     " no ", wanted(edge), " for ", title(target))};
      default:
        return {source.label,
                text(title(source), " went quiet: it gave nothing to ", title(target))};
    }
  }

  static std::string title(const Node& node) {
    if (node.is<InputNode>()) return "the request";
    if (node.is<OutputNode>()) return "the output";
    return node.label.empty() ? "a join" : text("step '", node.label, "'");
  }

  static std::string wanted(const Edge& edge) {
    if (edge.takes_rest) return "tensor";
    std::string names;
    for (const Rename& one : edge.tensors)
      names += text(names.empty() ? "'" : " or '", one.from, "'");
    return text("tensor ", names);
  }

  const Graph& graph_;
  const Joins& joins_;
  std::vector<bool> may_emit_;
};

}  // namespace pyruntime
