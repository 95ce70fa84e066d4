// The fixture of the core's tests: a core with a simulated clock, simulated workers, and a client
// that records its responses.
#pragma once

#include <list>

#include "fakes.h"
#include "graph/graph_scheduler.h"
#include "scheduler/queue_scheduler.h"

namespace pyruntime::testing {

using namespace std::chrono_literals;

inline Tensor filled(std::string name, Shape shape, std::int32_t value, Storage& storage) {
  const std::size_t count = element_count(shape).value_or(0);
  BufferRef data = storage.allocate(count * sizeof value);
  std::fill_n(reinterpret_cast<std::int32_t*>(data.data()), count, value);
  return {std::move(name), DataType::int32, std::move(shape), std::move(data), {}};
}

inline Tensor filled(std::string name, Shape shape, std::int32_t value = 0) {
  Storage heap;
  return filled(std::move(name), std::move(shape), value, heap);
}

inline std::int32_t first_value(const Tensor& tensor) {
  if (tensor.data.size() == 0) return 0;
  return *reinterpret_cast<const std::int32_t*>(tensor.data.data());
}

inline TensorSpec spec(std::string name, Shape dims = {-1}) {
  return {std::move(name), DataType::int32, std::move(dims)};
}

inline Signature x_to_y(std::uint32_t max_batch_size = 0) {
  return {max_batch_size, {spec("X")}, {spec("Y")}};
}

// Its model gives, for each requested output, the sum of its inputs plus one.
class FakeWorker final : public SimulatedWorker {
 public:
  using SimulatedWorker::SimulatedWorker;

  void finish(Duration took = 1ms, const Status& status = {}, Storage* storage = nullptr) {
    Storage heap;
    BatchResult result{.started = now(), .timing = {.compute_infer = took}};
    for (const Call* call : next_calls()) {
      Response& response = result.responses.emplace_back().emplace(Response{.status = status});
      std::int32_t sum = 1;
      for (const Tensor& input : call->request.inputs) sum += first_value(input);
      for (const std::string& name : call->request.outputs) {
        const Tensor& first = call->request.inputs.at(0);
        Tensor output = filled(name, first.shape, sum, storage ? *storage : heap);
        // A batch's rows differ.
        const auto* given = reinterpret_cast<const std::int32_t*>(first.data.data());
        auto* values = reinterpret_cast<std::int32_t*>(output.data.data());
        const std::size_t count = std::min(first.data.size(), output.data.size()) / sizeof sum;
        for (std::size_t place = 0; place < count; ++place) values[place] += given[place] - *given;
        response.outputs.push_back(std::move(output));
      }
    }
    end_batch(std::move(result));
  }

  // With no value, the empty final response.
  void send(CallId call, std::optional<std::int32_t> value, bool is_final = false) {
    Response response{.is_final = is_final || !value, .is_empty = !value};
    if (value) response.outputs.push_back(filled("Y", {1}, *value));
    respond(call, std::move(response));
  }
};

class Simulation final : public Caller {
 public:
  std::shared_ptr<Scheduler> add_model(const std::string& name, Signature signature,
                                       SchedulerOptions options = {}) {
    auto model =
        std::make_shared<QueueScheduler>(core, name, 1, std::move(signature), std::move(options));
    core.registry().publish(name, {model});
    return model;
  }
  std::shared_ptr<GraphScheduler> add_graph(const std::string& name, Signature signature,
                                            Graph graph) {
    auto model =
        std::make_shared<GraphScheduler>(core, name, 1, std::move(signature), std::move(graph));
    core.registry().publish(name, {model});
    return model;
  }
  FakeWorker& add_worker(std::shared_ptr<Scheduler> model) {
    FakeWorker& worker = workers.emplace_back(core, std::move(model));
    core.run_until_idle();
    return worker;
  }

  CallId submit(std::shared_ptr<Model> model, Tensor input, Context context = {},
                std::vector<std::string> outputs = {}, Instant deadline = never) {
    Request request{std::make_shared<Context>(std::move(context)), {}, std::move(outputs)};
    request.inputs.push_back(std::move(input));
    request.reservation = {model->model_quota(), Reservation::Kind::work, reserved_bytes};
    request.throttle = throttle;
    const std::size_t tag = ids_.size();
    const CallId id = core.submit(std::move(model), std::move(request), *this, tag, deadline);
    ids_.push_back(id);
    core.run_until_idle();
    return id;
  }
  CallId submit(std::shared_ptr<Model> model, Shape shape = {1}, Context context = {}) {
    return submit(std::move(model), filled("X", std::move(shape)), std::move(context));
  }
  void cancel(CallId call) {
    core.cancel(call);
    core.run_until_idle();
  }
  void advance(Duration time) {
    core.set_time(core.now() + time);
    core.run_until_idle();
  }

  void on_response(std::uint64_t tag, Response response) override {
    REQUIRE(!responses.contains(ids_.at(tag)));
    if (!response.outputs.empty() && response.outputs[0].data.size() != 0) {
      values[ids_.at(tag)].push_back(first_value(response.outputs[0]));
    }
    if (!response.is_final) return;
    order.push_back(ids_.at(tag));
    responses.emplace(ids_.at(tag), std::move(response));
  }
  Code code(CallId call) const { return responses.at(call).status.code; }

  std::size_t reserved_bytes = 0;      // for each request, as a transport would
  std::shared_ptr<Throttle> throttle;  // likewise
  std::vector<std::string> warnings;
  Core core{[this](const std::string& warning) { warnings.push_back(warning); }};
  std::list<FakeWorker> workers;
  std::map<CallId, std::vector<std::int32_t>> values;  // of every response
  std::map<CallId, Response> responses;                // the final ones
  Ids order;                                           // of the responses

 private:
  Ids ids_;
};

}  // namespace pyruntime::testing
