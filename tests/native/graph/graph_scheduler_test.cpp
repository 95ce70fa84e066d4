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

TEST_CASE("fan out runs at once on the same bytes") {
  Fork fork;
  const CallId call = fork.sim.submit(fork.model);
  REQUIRE(input_of(fork.left).data.data() == input_of(fork.right).data.data());
  REQUIRE(!input_of(fork.left).data.is_exclusive());
  fork.right.finish();
  REQUIRE(fork.sim.responses.empty());
  fork.left.finish();
  const Tensors& outputs = fork.sim.responses.at(call).outputs;
  REQUIRE(outputs.size() == 2);
  REQUIRE(outputs[0].name == "L");
  REQUIRE(outputs[1].name == "R");
}

TEST_CASE("subset of outputs skips steps and leaves the input exclusive") {
  Fork fork;
  const CallId call = fork.sim.submit(fork.model, filled("X", {1}), {}, {"R"});
  REQUIRE(fork.left.is_idle());
  REQUIRE(input_of(fork.right).data.is_exclusive());
  fork.right.finish();
  REQUIRE(fork.sim.responses.at(call).outputs.size() == 1);
}

TEST_CASE("failed step ends the execution with its code and withdraws the others") {
  Fork fork;
  const CallId call = fork.sim.submit(fork.model);
  fork.left.finish(1ms, {Code::not_found, "no such key"});
  const Status& status = fork.sim.responses.at(call).status;
  REQUIRE(status.code == Code::not_found);
  REQUIRE(status.message == "in ensemble 'fork', step 'left': no such key");
  REQUIRE(fork.right.is_idle());
  REQUIRE(fork.sim.core.open_calls() == 0);
}

TEST_CASE("graph is ready only while all its steps are") {
  Fork fork;
  REQUIRE(fork.model->is_ready());
  fork.left.die();
  REQUIRE(!fork.model->is_ready());
  fork.left.revive();
  fork.sim.core.registry().publish("right", {});
  REQUIRE(!fork.model->is_ready());
  const CallId call = fork.sim.submit(fork.model);
  REQUIRE(fork.sim.code(call) == Code::unavailable);
  REQUIRE(fork.left.is_idle());
}
