// What follows from a graph's edges alone. Each result has a flag for each node.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace pyruntime {

// The nodes that some path of one edge or more leads to.
std::vector<bool> downstream(const Graph& graph, std::vector<NodeIndex> sources);

// Where no step outlives the answer, the answer waits for every step that has begun. Elsewhere it
// perhaps waits for those whose success leads to it, and surely if each join on the way needs them.
enum class Awaited : std::uint8_t { perhaps, surely };
std::vector<bool> awaited_nodes(const Graph& graph, Awaited how);

}  // namespace pyruntime
