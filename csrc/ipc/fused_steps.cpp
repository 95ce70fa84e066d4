#include "ipc/fused_steps.h"

#include <algorithm>

#include "base/text.h"
#include "scheduler/dynamic_batcher.h"

namespace pyruntime {
namespace {

// Afterwards a model may be shown the bytes in place, which it is from their block's start.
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

std::size_t Passage::enter(const FusedCall& step, WorkerMemory& memory) {
  request.inputs.clear();
  for (const FusedInput& wire : step.inputs) {
    auto& [producer, made] = made_[wire.source];
    const auto found = std::ranges::find(made, wire.output, &Tensor::name);
    if (found == made.end()) {
      const TensorSpec* spec = step.signature.input(wire.input);
      if (spec == nullptr || spec->is_optional) continue;
      response.status = {Code::internal,
                         text("model '", producer->model, "' gave no output '", wire.output,
                              "', which '", step.model, "' requires"),
                         true};
      return wire.source;
    }
    Tensor& input = request.inputs.emplace_back(found->share());
    input.name = wire.input;
    if (wire.is_last_use) made.erase(found);
    isolate(input.data, memory);
  }
  request.outputs = step.outputs;
  try {
    rows = step.signature.admit(request, step.model);
  } catch (const Error& error) {
    response.status = error.status();
    for (const FusedInput& wire : step.inputs) {
      if (response.status.blames(made_[wire.source].first->model)) return wire.source;
    }
  }
  return made_.size();
}

bool Passage::can_share_batch(const Passage& other, const FusedCall& step) const {
  return pyruntime::can_share_batch(request.inputs, other.request.inputs, step.signature);
}

void Passage::isolate_outputs(WorkerMemory& memory) {
  for (Tensor& output : response.outputs) isolate(output.data, memory);
}

std::vector<std::pair<std::string, std::string>> Passage::leave(const FusedCall& step) {
  std::vector<std::pair<std::string, std::string>> departures;
  for (Tensor& output : response.outputs) {
    if (auto how = step.signature.present(output, step.model))
      departures.emplace_back(output.name, *how);
  }
  made_.emplace_back(&step, std::exchange(response.outputs, {}));
  if (const auto mark = std::ranges::find_if(response.parameters, marks_sequence);
      mark != response.parameters.end()) {
    response.status = {Code::unsupported, text("its response has the parameter '", mark->name,
                                               "', which only the last of fused steps may set")};
  }
  response.parameters.clear();
  return departures;
}

}  // namespace pyruntime
