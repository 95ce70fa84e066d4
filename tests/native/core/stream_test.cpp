// Decoupled models, alone and in graphs.
#include "simulation.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

using Values = std::vector<std::int32_t>;

Signature streaming() {
  Signature signature = x_to_y();
  signature.is_decoupled = true;
  return signature;
}

// A stream, each of whose responses goes through `map`, which has two instances.
struct StreamingGraph {
  explicit StreamingGraph(std::uint32_t max_calls_per_step = 0) {
    Graph graph(GraphRules{"ensemble", max_calls_per_step});
    const NodeIndex first = graph.add({CallNode{"source", latest_version, {"Y"}}, "source"});
    const NodeIndex second = graph.add({CallNode{"map", latest_version, {"Y"}}, "map"});
    graph.connect({Graph::input, first, {{"X", "X"}}});
    graph.connect({first, second, {{"Y", "X"}}});
    graph.connect({second, graph.add({OutputNode{}}), {{"Y", "Y"}}});
    call = sim.submit(sim.add_graph("pipeline", streaming(), graph));
    stream = source.batches()[0][0];
    source.leave_open();
  }

  Simulation sim;
  FakeWorker& source = sim.add_worker(sim.add_model("source", streaming()));
  std::shared_ptr<Scheduler> map = sim.add_model("map", x_to_y());
  FakeWorker& one = sim.add_worker(map);
  FakeWorker& other = sim.add_worker(map);
  CallId call;
  CallId stream;
};

}  // namespace

TEST_CASE("stream outlasts its batch and ends with its worker") {
  Simulation sim;
  auto model = sim.add_model("m", streaming());
  FakeWorker& worker = sim.add_worker(model);
  const CallId call = sim.submit(model);
  worker.leave_open();
  worker.send(call, 1);
  REQUIRE(sim.values[call] == Values{1});
  REQUIRE(model->open_calls() == 1);
  worker.die();
  REQUIRE(sim.code(call) == Code::internal);
  REQUIRE(model->open_calls() == 0);
}

TEST_CASE("open streams spread over the instances") {
  Simulation sim;
  auto model = sim.add_model("m", streaming());
  FakeWorker& one = sim.add_worker(model);
  FakeWorker& other = sim.add_worker(model);
  sim.submit(model);
  one.leave_open();
  sim.submit(model);
  REQUIRE(one.is_idle());
  REQUIRE(!other.is_idle());
}

TEST_CASE("preserved order holds a later stream whole") {
  Simulation sim;
  auto model = sim.add_model("m", streaming(), {.preserves_order = true});
  FakeWorker& worker = sim.add_worker(model);
  const Ids ids{sim.submit(model), sim.submit(model)};
  worker.leave_open();
  worker.leave_open();
  worker.send(ids[1], 2);
  worker.send(ids[0], 1);
  REQUIRE(sim.values[ids[0]] == Values{1});
  REQUIRE(sim.values[ids[1]].empty());
  worker.send(ids[0], {});
  REQUIRE(sim.values[ids[1]] == Values{2});
}

TEST_CASE("graph keeps a streams order and marks its last response") {
  StreamingGraph it;
  it.source.send(it.stream, 10);
  it.source.send(it.stream, 20, true);
  it.other.finish();
  it.one.finish();
  REQUIRE(it.sim.values[it.call] == Values{11, 21});
  REQUIRE(!it.sim.responses.at(it.call).is_empty);
}

TEST_CASE("graph of a silent stream ends with an empty response") {
  StreamingGraph it;
  it.source.send(it.stream, {});
  REQUIRE(it.sim.responses.at(it.call).is_empty);
  REQUIRE(it.sim.core.open_calls() == 0);
}

TEST_CASE("paused caller withholds credit through a graph") {
  StreamingGraph it;
  it.sim.core.set_paused(it.call, true);
  for (std::size_t i = 0; i < stream_credit; ++i) it.source.send(it.stream, 0);
  REQUIRE(it.source.credited == 0);
  it.sim.core.set_paused(it.call, false);
  REQUIRE(it.source.credited == stream_credit);
}

TEST_CASE("full step holds back the stream before it") {
  StreamingGraph it(1);
  Values expected;
  for (std::int32_t i = 0; i < 20; ++i) {
    it.source.send(it.stream, i);
    expected.push_back(i + 1);
  }
  REQUIRE(it.map->open_calls() == 1);
  REQUIRE(it.source.credited == 0);
  while (!it.one.is_idle()) it.one.finish();
  REQUIRE(it.sim.values[it.call] == expected);
  REQUIRE(it.source.credited == 20);
}

TEST_CASE("cancel reaches the worker of a graphs stream") {
  StreamingGraph it;
  it.sim.cancel(it.call);
  REQUIRE(it.source.cancelled == Ids{it.stream});
  it.source.send(it.stream, 1, true);
  REQUIRE(it.one.is_idle());
  REQUIRE(it.sim.core.open_calls() == 0);
}
