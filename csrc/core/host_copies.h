// The copies in host memory that come before a client's request starts, or before its response is
// delivered. A frontend makes them, and Transfers holds the call back meanwhile.
#pragma once

#include <functional>
#include <optional>

#include "base/status.h"
#include "core/tensor.h"

namespace pyruntime {

class HostCopies {
 public:
  using Done = std::function<void(const Status&)>;

  // Each returns its outcome, or else nothing and later calls `done`. Until then, the core keeps
  // the tensors and does not look at their bytes.
  virtual std::optional<Status> fill_inputs(Done done) = 0;
  virtual std::optional<Status> write_outputs(const Tensors& outputs, Done done) = 0;
  // The caller has gone. Nothing may be written to its memory once this has returned.
  virtual void stop_writing() = 0;

 protected:
  ~HostCopies() = default;
};

}  // namespace pyruntime
