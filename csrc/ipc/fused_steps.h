// Passes a request's tensors from one fused step to the next, inside a worker.
//
// With --fuse-steps, one worker runs several consecutive steps of an ensemble. Between them it must
// do what the server does between separate workers: rename tensors, check and reshape them with the
// step's signature, and make sure that no model can change a tensor that another model holds.
// pyruntime/worker/native/fused.pxi keeps a FusedRequestState for each request of a batch, and
// calls `prepare_inputs`, the model, `isolate_outputs` and `keep_outputs` for each step in turn.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "base/text.h"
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
  std::size_t prepare_inputs(const FusedStepSpec& step, WorkerMemory& memory) {
    item.request.inputs.clear();
    for (const FusedInput& wire : step.inputs) {
      auto& [producer, outputs] = outputs_by_step_[wire.source];
      const auto found = std::ranges::find(outputs, wire.output, &Tensor::name);
      if (found == outputs.end()) {
        const TensorSpec* spec = step.signature.input(wire.input);
        if (spec == nullptr || spec->is_optional) continue;
        item.response.status = {Code::internal,
                                text("model '", producer->model, "' gave no output '", wire.output,
                                     "', which '", step.model, "' requires"),
                                true};
        return wire.source;
      }
      Tensor& input = item.request.inputs.emplace_back(found->share());
      input.name = wire.input;
      if (wire.is_last_use) outputs.erase(found);
      isolate(input.data, memory);
    }
    item.request.outputs = step.outputs;
    try {
      rows = step.signature.admit(item.request, step.model);
    } catch (const Error& error) {
      item.response.status = error.status();
      for (const FusedInput& wire : step.inputs) {
        if (item.response.status.blames(outputs_by_step_[wire.source].first->model))
          return wire.source;
      }
    }
    return outputs_by_step_.size();
  }

  // Copies each output that the model could still change.
  void isolate_outputs(WorkerMemory& memory) {
    for (Tensor& output : item.response.outputs) isolate(output.data, memory);
  }

  // Keeps the outputs for later steps. For each one that does not match the step's configuration,
  // returns its name and a description of the mismatch.
  std::vector<std::pair<std::string, std::string>> keep_outputs(const FusedStepSpec& step) {
    std::vector<std::pair<std::string, std::string>> mismatches;
    for (Tensor& output : item.response.outputs) {
      if (auto how = step.signature.present(output, step.model))
        mismatches.emplace_back(output.name, *how);
    }
    outputs_by_step_.emplace_back(&step, std::exchange(item.response.outputs, {}));
    if (const auto mark = std::ranges::find_if(item.response.parameters, marks_sequence);
        mark != item.response.parameters.end()) {
      item.response.status = {Code::unsupported,
                              text("its response has the parameter '", mark->name,
                                   "', which only the last of fused steps may set")};
    }
    item.response.parameters.clear();
    return mismatches;
  }

 private:
  // Copies the bytes, unless they can be exposed to a model in place. For that, nobody else may
  // refer to them, and they must begin at the start of their block.
  static void isolate(BufferRef& bytes, WorkerMemory& memory) {
    if (bytes.arena() == nullptr) return;  // a model is always given a copy of these
    if (bytes.is_exclusive() && bytes.data() == BufferRef(*bytes.block()).data()) return;
    memory.count_copy(bytes.size());
    bytes = memory.copy(bytes.view());
  }

  static bool marks_sequence(const Parameter& one) {
    return one.name == "sequence_id" || one.name == "sequence_start" || one.name == "sequence_end";
  }

  std::vector<std::pair<const FusedStepSpec*, Tensors>> outputs_by_step_;
};

}  // namespace pyruntime
