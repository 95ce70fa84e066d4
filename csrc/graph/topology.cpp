#include "graph/topology.h"

namespace pyruntime {

std::vector<bool> downstream(const Graph& graph, std::vector<NodeIndex> sources) {
  std::vector<bool> is_reached(graph.nodes().size());
  while (!sources.empty()) {
    const Node& node = graph.nodes()[sources.back()];
    sources.pop_back();
    for (const EdgeIndex edge : node.outgoing) {
      const NodeIndex target = graph.edges()[edge].target;
      if (!is_reached[target]) sources.push_back(target);
      is_reached[target] = true;
    }
  }
  return is_reached;
}

std::vector<bool> awaited_nodes(const Graph& graph, Awaited how) {
  std::vector<bool> is_awaited(graph.nodes().size(), !graph.rules().outlives_answer());
  std::vector<NodeIndex> found;
  for (NodeIndex index = 0; index < is_awaited.size(); ++index) {
    if (graph.nodes()[index].is<OutputNode>()) found.push_back(index);
  }
  while (!found.empty()) {
    const Node& node = graph.nodes()[found.back()];
    found.pop_back();
    if (how == Awaited::surely && node.join != Join::inner && node.incoming.size() > 1) continue;
    for (const EdgeIndex index : node.incoming) {
      const Edge& edge = graph.edges()[index];
      if (edge.only == Only::failure || is_awaited[edge.source]) continue;
      is_awaited[edge.source] = true;
      found.push_back(edge.source);
    }
  }
  return is_awaited;
}

}  // namespace pyruntime
