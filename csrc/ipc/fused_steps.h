// Between fused steps, a worker does what the core does between others: it checks and reshapes
// tensors, renames them, and sees that no model can change another's.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/signature.h"
#include "ipc/worker_memory.h"

namespace pyruntime {

// A tensor that a step reads from an earlier one.
struct FusedInput {
  std::size_t source = 0;  // that step's place in the run
  std::string output;
  std::string input;
  bool is_last_use = false;
};

struct FusedCall {
  std::string model;
  Signature signature;
  bool batches_requests = false;
  std::vector<FusedInput> inputs;
  std::vector<std::string> outputs;
};

// One request's way through a run of fused steps.
class Passage {
 public:
  Request request;    // to the step that is next
  Response response;  // of the step that ran last
  std::uint32_t rows = 0;

  // Makes and checks `request`. If that is refused, `response` has the error, and this returns the
  // place of the step that is to blame.
  std::size_t enter(const FusedCall& step, WorkerMemory& memory);
  bool can_share_batch(const Passage& other, const FusedCall& step) const;
  // Copies those of the response's outputs that the model could still change.
  void isolate_outputs(WorkerMemory& memory);
  // Keeps the response's outputs for later steps. Returns how some depart from their specs.
  std::vector<std::pair<std::string, std::string>> leave(const FusedCall& step);

 private:
  std::vector<std::pair<const FusedCall*, Tensors>> made_;  // by each step so far
};

}  // namespace pyruntime
