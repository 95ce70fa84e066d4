#include "ipc/fused_steps.h"

#include <algorithm>

#include "base/text.h"

namespace pyruntime {
namespace {

// Copies the bytes, unless they can be exposed to a model in place. For that, nobody else may refer
// to them, and they must begin at the start of their block.
void isolate(BufferRef& bytes, WorkerMemory& memory) {
  if (bytes.arena() == nullptr) return;  // a model is always given a copy of these
  if (bytes.is_exclusive() && bytes.data() == BufferRef(*bytes.block()).data()) return;
  memory.count_copy(bytes.size());
  bytes = memory.copy(bytes.view());
}

bool marks_sequence(const Parameter& one) {
  return one.name == "sequence_id" || one.name == "sequence_start" || one.name == "sequence_end";
}

}  // namespace

std::size_t FusedRequestState::prepare_inputs(const FusedStepSpec& step, WorkerMemory& memory) {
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

void FusedRequestState::isolate_outputs(WorkerMemory& memory) {
  for (Tensor& output : item.response.outputs) isolate(output.data, memory);
}

std::vector<std::pair<std::string, std::string>> FusedRequestState::keep_outputs(
    const FusedStepSpec& step) {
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

}  // namespace pyruntime
