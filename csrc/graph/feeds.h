// A pipeline can feed its results to the entry nodes of other pipelines. A fed execution has no
// caller, and must join only packets that come from the same client request, or have the same key.
// An `Origin`, which travels in the Context, identifies that request. feeds.cpp has the
// GraphScheduler's side.
#pragma once

#include <map>
#include <memory>

#include "core/request.h"

namespace pyruntime {

class GraphScheduler;

// Once none of an origin's executions is active, nothing more can be fed, so the fed ones stop
// waiting.
struct Origin {
  std::size_t active_executions = 0;  // that have a caller to answer, or a step running
  std::map<std::weak_ptr<GraphScheduler>, CallId, std::owner_less<>> fed_executions;
};

}  // namespace pyruntime
