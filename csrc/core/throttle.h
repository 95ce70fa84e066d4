// Backpressure on a call that has been admitted, and so can no longer be refused.
//
// A request may carry a Throttle, which its scheduler asks before it starts the call. A connection
// with too many unread responses is one (core/connection_quota.h). So is a graph's step whose
// outputs are larger than its inputs, when memory is short.
#pragma once

#include <cstdint>

namespace pyruntime {

class ConnectionQuota;

class Throttle {
 public:
  // Whether a call with this `Request::rank` must wait for now. If so, all higher ranks must too.
  virtual bool delays(std::uint64_t rank) = 0;
  // The connection that will read the response, or null if no client reads it directly.
  virtual ConnectionQuota* connection() { return nullptr; }

 protected:
  ~Throttle() = default;
};

}  // namespace pyruntime
