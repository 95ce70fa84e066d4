// A stateful model for the simulation: it adds X to its state, and answers with the sum.
#pragma once

#include "scheduler/sequence/controls.h"
#include "scheduler/sequence/sequence_scheduler.h"
#include "simulation.h"

namespace pyruntime::testing {

enum Flags : std::uint8_t { goes_on = 0, starts = 1, ends = 2, alone = starts | ends };

inline Context in_sequence(SequenceId id, Flags flags = goes_on) {
  Context context;
  context.sequence_id = std::move(id);
  context.sequence_start = (flags & starts) != 0;
  context.sequence_end = (flags & ends) != 0;
  return context;
}

inline SequenceOptions with_state(SequenceOptions options) {
  options.states.push_back({"IN", "OUT", DataType::int32, {-1}, {1}, blank(DataType::int32, {1})});
  return options;
}

// It has the controls START and READY.
inline std::shared_ptr<SequenceScheduler> add_stateful(Simulation& sim, const std::string& name,
                                                       Signature signature,
                                                       SequenceOptions options) {
  for (const auto& [kind, input] :
       {std::pair(Control::Kind::start, "START"), std::pair(Control::Kind::ready, "READY")}) {
    options.controls.push_back(
        {kind, input, DataType::int32, filled("", {1}, 0).data, filled("", {1}, 1).data});
  }
  auto model = std::make_shared<SequenceScheduler>(sim.core, name, 1, std::move(signature),
                                                   std::move(options));
  sim.core.registry().publish(name, {model});
  return model;
}

class StatefulWorker final : public SimulatedWorker {
 public:
  // What the model sees of a request.
  struct Row {
    CallId call;
    SequenceId id;
    std::int32_t x;
    std::int32_t state;
    bool is_start;
    bool is_ready;
    std::int64_t state_size;
  };
  using Rows = std::vector<Row>;

  StatefulWorker(Core& core, std::shared_ptr<Scheduler> scheduler)
      : SimulatedWorker(core, std::move(scheduler)) {
    core.run_until_idle();
  }

  void offer(BatchId batch, std::span<Call* const> calls) override {
    SimulatedWorker::offer(batch, calls);
    Rows& rows = rows_[batch];
    for (const Call* call : calls) {
      const Tensors& inputs = call->request.inputs;
      const auto value = [&](const char* name) {
        const auto found = std::ranges::find(inputs, name, &Tensor::name);
        return found == inputs.end() ? 0 : first_value(*found);
      };
      const auto state = std::ranges::find(inputs, "IN", &Tensor::name);
      rows.push_back({call->id, call->request.context->sequence_id, value("X"), value("IN"),
                      value("START") == 1, value("READY") == 1,
                      state == inputs.end() ? 0 : state->shape.back()});
    }
  }
  const Rows& next_rows() const { return rows_.at(next_batch()); }

  static Response sum(const Row& row, std::int64_t state_size, Storage& storage) {
    Response response;
    response.outputs.push_back(filled("Y", {1, 1}, row.state + row.x));
    if (row.state_size == 0) return response;
    response.outputs.push_back(filled("OUT", {1, state_size}, row.state + row.x, storage));
    return response;
  }

  void finish(Duration took = 1ms, const Status& status = {}, std::int64_t state_size = 1) {
    Storage heap;
    BatchResult result{.timing = {.compute_infer = took}};
    for (const Row& row : next_rows()) {
      result.responses.emplace_back(status.ok() ? sum(row, state_size, heap)
                                                : Response{.status = status});
    }
    end_batch(std::move(result));
  }

 private:
  std::map<BatchId, Rows> rows_;
};

}  // namespace pyruntime::testing
