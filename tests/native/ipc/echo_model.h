// A model for a worker's real end of a channel, which answers each request with its input.
#pragma once

#include "ipc/server_link.h"

namespace pyruntime::testing {

// Runs one batch, and returns false if none is on offer. The result is sent by the next `pump`.
inline bool echo_batch(ServerLink& worker) {
  if (!worker.claim_batch()) return false;
  worker.begin_compute();
  worker.end_compute();
  for (BatchItem& one : worker.batch()) {
    Tensor& input = one.request.inputs[0];
    input.data = worker.memory().capture(input.data.data(), input.data.size(), 4);
    one.response.outputs.emplace_back(std::move(input)).name = "Y";
    one.has_response = true;
    worker.close_call(one.call);
  }
  worker.finish_batch();
  return true;
}

}  // namespace pyruntime::testing
