// Passes a request's tensors from one fused step to the next, inside a worker.
//
// With --fuse-steps, one worker runs several consecutive steps of an ensemble. Between them it must
// do what the server does between separate workers: rename tensors, check and reshape them with the
// step's signature, and make sure that no model can change a tensor that another model holds.
// pyruntime/worker/native/fused.pxi keeps a FusedRequestState for each request of a batch, and
// calls `prepare_inputs`, the model, `isolate_outputs` and `keep_outputs` for each step in turn.
#pragma once

#include <string>
#include <vector>

#include "core/signature.h"
#include "ipc/server_link.h"

namespace pyruntime {

// A tensor that a step reads from an earlier step.
struct FusedInput {
  std::size_t source = 0;    // the earlier step's index
  std::string output;        // the tensor's name there
  std::string input;         // and its name here
  bool is_last_use = false;  // no later input reads it, so it need not be kept
};

struct FusedStepSpec {
  std::string model;
  Signature signature;
  std::vector<FusedInput> inputs;
  std::vector<std::string> outputs;  // those that the step is asked for
};

class FusedRequestState {
 public:
  BatchItem item{};        // the request to the current step, and that step's response
  std::uint32_t rows = 0;  // the request's batch size

  // Builds `item.request` from earlier steps' outputs, and checks it. If it is invalid, the error
  // is in `item.response`, and the result is the index of the step that is at fault.
  std::size_t prepare_inputs(const FusedStepSpec& step, WorkerMemory& memory);
  // Copies each output that the model could still change.
  void isolate_outputs(WorkerMemory& memory);
  // Keeps the outputs for later steps. For each one that does not match the step's configuration,
  // returns its name and a description of the mismatch.
  std::vector<std::pair<std::string, std::string>> keep_outputs(const FusedStepSpec& step);

 private:
  std::vector<std::pair<const FusedStepSpec*, Tensors>> outputs_by_step_;
};

}  // namespace pyruntime
