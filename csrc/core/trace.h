// The interface through which the core and graphs report every call that is made for one traced
// request. A request carries it in `Request::trace`. The implementations are in trace/.
#pragma once

#include "core/request.h"

namespace pyruntime {

struct Call;

class Trace {
 public:
  Trace() = default;
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  virtual ~Trace() = default;

  // A call has started: the request's own, or one that `call.request.parent` made.
  virtual void on_start(const Call& call) = 0;
  // A graph has made this call for this node. It may or may not have started.
  virtual void on_step(CallId call, std::uint32_t node, const std::string& label) = 0;
  virtual void on_response(const Call& call, const Response& response, Instant now) = 0;
  // Whether it records the tensors' bytes.
  virtual bool has_tensors() const = 0;
  // What the model that runs the call gets from `request.trace().get_context()`; empty for None.
  virtual std::string context(CallId call) = 0;
};

}  // namespace pyruntime
