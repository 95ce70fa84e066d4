// What can still happen in a run, now that some edge has stayed silent.
#pragma once

#include <string>
#include <vector>

#include "graph/joins.h"

namespace pyruntime {

class Reachability {
 public:
  // `may_yield` marks the nodes that wait for something from outside the run.
  Reachability(const Graph& graph, const Joins& joins, std::vector<bool> may_yield);

  // With something other than a failure.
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
  bool is_lost(EdgeIndex edge) const { return !joins_.holds(edge) && !may_deliver(edge); }
  bool may_fire(const Node& node) const;
  Cause describe(EdgeIndex index) const;

  const Graph& graph_;
  const Joins& joins_;
  std::vector<bool> may_yield_;
};

}  // namespace pyruntime
