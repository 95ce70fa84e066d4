// Graphs as ensembles use them: calls and inner joins.
#include "simulation.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

// X goes to `left` and to `right`, whose outputs are L and R.
struct Fork {
  Fork() {
    Graph graph(GraphRules{"ensemble"});
    const NodeIndex a = graph.add({CallNode{"left", latest_version, {"Y"}}, "left"});
    const NodeIndex b = graph.add({CallNode{"right", latest_version, {"Y"}}, "right"});
    const NodeIndex output = graph.add({OutputNode{}});
    graph.connect({Graph::input, a, {{"X", "X"}}});
    graph.connect({Graph::input, b, {{"X", "X"}}});
    graph.connect({b, output, {{"Y", "R"}}});
    graph.connect({a, output, {{"Y", "L"}}});
    model = sim.add_graph("fork", {0, {spec("X")}, {spec("L"), spec("R")}}, graph);
  }

  Simulation sim;
  FakeWorker& left = sim.add_worker(sim.add_model("left", x_to_y()));
  FakeWorker& right = sim.add_worker(sim.add_model("right", x_to_y()));
  std::shared_ptr<GraphScheduler> model;
};

const Tensor& input_of(const FakeWorker& worker) {
  return worker.next_calls()[0]->request.inputs[0];
}

}  // namespace

TEST(fan_out_runs_at_once_on_the_same_bytes) {
  Fork fork;
  const CallId call = fork.sim.submit(fork.model);
  CHECK(input_of(fork.left).data.data() == input_of(fork.right).data.data());
  CHECK(!input_of(fork.left).data.is_exclusive());
  fork.right.finish();
  CHECK(fork.sim.responses.empty());
  fork.left.finish();
  const Tensors& outputs = fork.sim.responses.at(call).outputs;
  CHECK(outputs.size() == 2 && outputs[0].name == "L" && outputs[1].name == "R");
}

TEST(subset_of_outputs_skips_steps_and_leaves_the_input_exclusive) {
  Fork fork;
  const CallId call = fork.sim.submit(fork.model, filled("X", {1}), {}, {"R"});
  CHECK(fork.left.is_idle() && input_of(fork.right).data.is_exclusive());
  fork.right.finish();
  CHECK(fork.sim.responses.at(call).outputs.size() == 1);
}

TEST(failed_step_ends_the_execution_with_its_code_and_withdraws_the_others) {
  Fork fork;
  const CallId call = fork.sim.submit(fork.model);
  fork.left.finish(1ms, {Code::not_found, "no such key"});
  const Status& status = fork.sim.responses.at(call).status;
  CHECK(status.code == Code::not_found);
  CHECK(status.message == "in ensemble 'fork', step 'left': no such key");
  CHECK(fork.right.is_idle() && fork.sim.core.open_calls() == 0);
}

TEST(graph_is_ready_only_while_all_its_steps_are) {
  Fork fork;
  CHECK(fork.model->is_ready());
  fork.left.die();
  CHECK(!fork.model->is_ready());
  fork.left.revive();
  fork.sim.core.registry().publish("right", {});
  CHECK(!fork.model->is_ready());
  const CallId call = fork.sim.submit(fork.model);
  CHECK(fork.sim.code(call) == Code::unavailable && fork.left.is_idle());
}
