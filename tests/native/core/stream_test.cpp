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

TEST(stream_outlasts_its_batch_and_ends_with_its_worker) {
  Simulation sim;
  auto model = sim.add_model("m", streaming());
  FakeWorker& worker = sim.add_worker(model);
  const CallId call = sim.submit(model);
  worker.leave_open();
  worker.send(call, 1);
  CHECK(sim.values[call] == Values{1} && model->open_calls() == 1);
  worker.die();
  CHECK(sim.code(call) == Code::internal && model->open_calls() == 0);
}

TEST(open_streams_spread_over_the_instances) {
  Simulation sim;
  auto model = sim.add_model("m", streaming());
  FakeWorker& one = sim.add_worker(model);
  FakeWorker& other = sim.add_worker(model);
  sim.submit(model);
  one.leave_open();
  sim.submit(model);
  CHECK(one.is_idle() && !other.is_idle());
}

TEST(preserved_order_holds_a_later_stream_whole) {
  Simulation sim;
  auto model = sim.add_model("m", streaming(), {.preserves_order = true});
  FakeWorker& worker = sim.add_worker(model);
  const Ids ids{sim.submit(model), sim.submit(model)};
  worker.leave_open();
  worker.leave_open();
  worker.send(ids[1], 2);
  worker.send(ids[0], 1);
  CHECK(sim.values[ids[0]] == Values{1} && sim.values[ids[1]].empty());
  worker.send(ids[0], {});
  CHECK(sim.values[ids[1]] == Values{2});
}

TEST(graph_keeps_a_streams_order_and_marks_its_last_response) {
  StreamingGraph it;
  it.source.send(it.stream, 10);
  it.source.send(it.stream, 20, true);
  it.other.finish();
  it.one.finish();
  CHECK(it.sim.values[it.call] == Values{11, 21} && !it.sim.responses.at(it.call).is_empty);
}

TEST(graph_of_a_silent_stream_ends_with_an_empty_response) {
  StreamingGraph it;
  it.source.send(it.stream, {});
  CHECK(it.sim.responses.at(it.call).is_empty && it.sim.core.open_calls() == 0);
}

TEST(paused_caller_withholds_credit_through_a_graph) {
  StreamingGraph it;
  it.sim.core.set_paused(it.call, true);
  for (std::size_t i = 0; i < stream_credit; ++i) it.source.send(it.stream, 0);
  CHECK(it.source.credited == 0);
  it.sim.core.set_paused(it.call, false);
  CHECK(it.source.credited == stream_credit);
}

TEST(full_step_holds_back_the_stream_before_it) {
  StreamingGraph it(1);
  Values expected;
  for (std::int32_t i = 0; i < 20; ++i) {
    it.source.send(it.stream, i);
    expected.push_back(i + 1);
  }
  CHECK(it.map->open_calls() == 1 && it.source.credited == 0);
  while (!it.one.is_idle()) it.one.finish();
  CHECK(it.sim.values[it.call] == expected && it.source.credited == 20);
}

TEST(cancel_reaches_the_worker_of_a_graphs_stream) {
  StreamingGraph it;
  it.sim.cancel(it.call);
  CHECK(it.source.cancelled == Ids{it.stream});
  it.source.send(it.stream, 1, true);
  CHECK(it.one.is_idle() && it.sim.core.open_calls() == 0);
}
