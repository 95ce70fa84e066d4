// What keeps an admitted call from starting while there is no room for its answer.
#pragma once

#include <cstdint>

namespace pyruntime {

class ConnectionQuota;

class Throttle {
 public:
  // Whether a call of this rank must wait for now. If so, all of a higher rank must too.
  virtual bool holds(std::uint64_t rank) = 0;
  // Of the client that reads the answer, if one does.
  virtual ConnectionQuota* connection() { return nullptr; }

 protected:
  ~Throttle() = default;
};

}  // namespace pyruntime
