// One request to a pipeline that feeds others, and all that comes of it.
#pragma once

#include <map>
#include <memory>

#include "core/request.h"

namespace pyruntime {

class GraphScheduler;

// Fed runs join only what has one origin. Once no run is active, nothing more can come to them.
struct Origin {
  std::size_t active_runs = 0;  // that owe an answer, or have a step under way
  std::map<std::weak_ptr<GraphScheduler>, CallId, std::owner_less<>> fed_runs;
};

}  // namespace pyruntime
