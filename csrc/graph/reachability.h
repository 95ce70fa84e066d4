// Works out which nodes of an execution can still fire once some edge has been skipped. The
// execution uses it to fire outer joins early, and to fail at once, with the reason, if no output
// can be reached.
#pragma once

#include <string>
#include <vector>

#include "graph/joins.h"

namespace pyruntime {

class Reachability {
 public:
  // `may_emit` marks the nodes that wait for something from outside, such as a model's response.
  Reachability(const Graph& graph, const Joins& joins, std::vector<bool> may_emit);

  // Whether an output node may still get something other than a failure.
  bool may_answer() const;
  // Whether an edge that has nothing for the node may yet get something.
  bool may_get_more(const Node& node) const;

  struct Cause {
    std::string step;  // empty if it is the request's or the graph's own doing
    std::string text;
  };
  Cause why_no_answer() const;

 private:
  bool may_deliver(EdgeIndex edge) const;
  bool is_dead(EdgeIndex edge) const { return !joins_.holds(edge) && !may_deliver(edge); }
  bool may_fire(const Node& node) const;
  Cause describe(EdgeIndex index) const;

  const Graph& graph_;
  const Joins& joins_;
  std::vector<bool> may_emit_;
};

}  // namespace pyruntime
