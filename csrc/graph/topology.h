// Questions about a graph that its edges alone answer. Each result has one flag for each node.
#pragma once

#include <vector>

#include "graph/graph.h"

namespace pyruntime {

// The nodes that some path of one edge or more leads to.
std::vector<bool> downstream(const Graph& graph, std::vector<NodeIndex> sources);

// The nodes that the answer waits for. If no step may outlive the answer, that is all of them.
// Otherwise it `perhaps` waits for those whose success leads to an output, and `surely` if every
// join on the way needs them.
enum class Awaited : std::uint8_t { perhaps, surely };
std::vector<bool> awaited_nodes(const Graph& graph, Awaited how);

}  // namespace pyruntime
