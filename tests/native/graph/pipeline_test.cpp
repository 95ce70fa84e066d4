// The parts of the graph IR that ensembles do not use.
#include <random>

#include "base/text.h"
#include "simulation.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

// A schemaless graph whose steps each have their own model and worker, which turns X into Y.
struct Pipeline {
  explicit Pipeline(std::uint32_t max_backlog = 4, std::uint32_t max_visits = 0)
      : graph({.kind = "pipeline",
               .is_schemaless = true,
               .max_visits = max_visits,
               .max_backlog = max_backlog}) {}

  NodeIndex step(const std::string& name, Join join = Join::inner, Batching batching = {}) {
    const NodeIndex node = graph.add({.action = CallNode{name, latest_version, {}, OnError::blame},
                                      .label = name,
                                      .join = join,
                                      .batching = batching});
    workers[name] = &sim.add_worker(sim.add_model(name, x_to_y()));
    graph.connect({.source = node, .target = errors, .only = Only::failure});
    return node;
  }
  NodeIndex output(Join join = Join::inner, std::uint64_t window_us = 0) {
    return graph.add({OutputNode{}, "", join, window_us});
  }
  void wire(NodeIndex source, NodeIndex target, const char* from, const char* to) {
    graph.connect({source, target, {{from, to}}, false, 0, Only::success, true});
  }
  GraphScheduler& graph_scheduler() {
    if (!model)
      model = sim.add_graph("p", {.inputs = {}, .outputs = {}, .is_schemaless = true}, graph);
    return *model;
  }
  CallId submit(std::int32_t value = 0, Shape shape = {1}) {
    graph_scheduler();
    return sim.submit(model, filled("X", std::move(shape), value));
  }
  void feed(NodeIndex entry, const char* key, const char* name) {
    Packet packet{std::make_shared<Context>(
        Context{.id = "", .parameters = {}, .sequence_id = {}, .key = key})};
    packet.tensors.push_back(filled(name, {1}));
    graph_scheduler().feed(entry, std::move(packet));
    sim.core.run_until_idle();
  }
  FakeWorker& operator[](const std::string& name) { return *workers.at(name); }
  bool says(CallId call, std::string_view words) const {
    return sim.responses.at(call).status.message.find(words) != std::string::npos;
  }

  Simulation sim;
  Graph graph;
  NodeIndex errors = output(Join::any);
  std::map<std::string, FakeWorker*> workers;
  std::shared_ptr<GraphScheduler> model;
};

// Both steps take the request, and both go to the output.
void fork(Pipeline& p, NodeIndex output, const char* right_takes = "X") {
  const NodeIndex left = p.step("left");
  const NodeIndex right = p.step("right");
  p.wire(Graph::input, left, "X", "X");
  p.wire(Graph::input, right, right_takes, "X");
  p.wire(left, output, "Y", "Y");
  p.wire(right, output, "Y", "Y");
}

void add_side_step(Pipeline& p, const char* output_takes = "Y", Batching batching = {}) {
  const NodeIndex main = p.step("main");
  p.wire(Graph::input, main, "X", "X");
  p.wire(Graph::input, p.step("side", Join::inner, batching), "X", "X");
  p.wire(main, p.output(), output_takes, "Y");
}

void add_batched_step(Pipeline& p, Batching batching) {
  const NodeIndex step = p.step("step", Join::inner, batching);
  p.wire(Graph::input, step, "X", "X");
  p.wire(step, p.output(), "Y", "Y");
}

const Shape& next_shape(const FakeWorker& worker) {
  return worker.next_calls()[0]->request.inputs[0].shape;
}

}  // namespace

TEST_CASE("inner join keeps repeated names") {
  Pipeline p;
  fork(p, p.output());
  const CallId call = p.submit();
  p["right"].finish();
  p["left"].finish();
  REQUIRE(p.sim.responses.at(call).outputs.size() == 2);
}

TEST_CASE("outer join goes exactly at the end of its window") {
  Pipeline p;
  fork(p, p.output(Join::outer, 100));
  const CallId call = p.submit();
  p["left"].finish();
  p.sim.advance(99us);
  REQUIRE(p.sim.responses.empty());
  p.sim.advance(1us);
  REQUIRE(p.sim.responses.at(call).outputs.size() == 1);
  REQUIRE(p.graph_scheduler().backlog() == 1);
  int drained = 0;
  p.sim.core.when_drained(p.graph_scheduler().shared_from_this(), true, [&] { ++drained; });
  p.sim.core.run_until_idle();
  REQUIRE(drained == 0);
  p["right"].finish();
  REQUIRE(p.graph_scheduler().backlog() == 0);
  REQUIRE(p.sim.core.open_calls() == 0);
  REQUIRE(drained == 1);
}

TEST_CASE("outer join does not wait for what cannot come") {
  Pipeline p;
  fork(p, p.output(Join::outer, 100), "absent");
  const CallId call = p.submit();
  p["left"].finish();
  REQUIRE(p.sim.responses.at(call).outputs.size() == 1);
}

TEST_CASE("inner join past its window is an error at once") {
  Pipeline p;
  fork(p, p.output(Join::inner, 5000));
  const CallId call = p.submit();
  p["left"].finish();
  p.sim.advance(5ms);
  REQUIRE(p.sim.code(call) == Code::step_failed);
  REQUIRE(p.says(call, "join window of 5 ms"));
  p["right"].finish();
}

TEST_CASE("quiet step is named while a side step still runs") {
  Pipeline p;
  add_side_step(p, "rare");
  const CallId call = p.submit();
  p["main"].finish();
  REQUIRE(p.says(call, "step 'main' went quiet: it gave no tensor 'rare' for the output"));
  REQUIRE(!p["side"].is_idle());
  p["side"].finish();
}

TEST_CASE("side steps failure answers only if it comes first") {
  Pipeline p;
  add_side_step(p);
  const CallId first = p.submit();
  p["side"].finish(1ms, {Code::internal, "broken"});
  p["main"].finish();
  const CallId second = p.submit();
  p["main"].finish();
  p["side"].finish(1ms, {Code::internal, "broken"});
  REQUIRE(p.sim.responses.at(first).status.message == "side : broken");
  REQUIRE(p.sim.code(second) == Code::ok);
}

TEST_CASE("full backlog refuses new requests and keeps the side work of accepted ones") {
  Pipeline p(1);
  add_side_step(p);
  const Ids accepted{p.submit(0), p.submit(1)};
  for (const CallId call : accepted) {
    p["main"].finish();
    REQUIRE(p.sim.code(call) == Code::ok);
  }
  REQUIRE(p.sim.code(p.submit()) == Code::unavailable);
  REQUIRE(p["main"].is_idle());
  REQUIRE(p.graph_scheduler().backlog() == 2);
  REQUIRE(p.graph_scheduler().refused() == 1);
  REQUIRE(first_value(p["side"].next_calls()[0]->request.inputs[0]) == 0);
  p.sim.core.registry().publish("p", {});
  const std::weak_ptr<GraphScheduler> replaced = std::exchange(p.model, nullptr);
  p["side"].finish();
  REQUIRE(!replaced.expired());
  p["side"].finish();
  REQUIRE(replaced.expired());
  REQUIRE(p.sim.core.open_calls() == 0);
}

TEST_CASE("cycle ends with an error after its last visit") {
  Pipeline p(4, 3);
  const NodeIndex loop = p.step("loop", Join::any);
  p.wire(Graph::input, loop, "X", "X");
  p.wire(loop, loop, "Y", "X");
  p.wire(loop, p.output(), "stop", "Y");
  const CallId call = p.submit();
  for (int round = 0; round < 3; ++round) p["loop"].finish();
  REQUIRE(p["loop"].is_idle());
  REQUIRE(p.says(call, "loop : it has run 3 times"));
}

TEST_CASE("batch gives each caller its own rows and keeps odd requests apart") {
  Pipeline p;
  add_batched_step(p, {3, 100});
  const CallId first = p.submit(1, {2});
  const CallId odd =
      p.sim.submit(p.model, {1}, {.id = "", .parameters = {{"k", true}}, .sequence_id = {}});
  REQUIRE(p["step"].is_idle());
  const CallId last = p.submit(3, {1});
  REQUIRE(next_shape(p["step"]) == Shape{3});
  p["step"].finish();
  REQUIRE(p.sim.responses.at(first).outputs.at(0).shape == Shape{2});
  REQUIRE(p.sim.responses.at(last).outputs.at(0).data.size() == sizeof(std::int32_t));
  p.sim.advance(99us);
  REQUIRE(p["step"].is_idle());
  p.sim.advance(1us);
  p["step"].finish();
  REQUIRE(p.sim.code(odd) == Code::ok);
}

TEST_CASE("batch that fails runs again caller by caller without those that left") {
  Pipeline p;
  add_batched_step(p, {3});
  const Ids calls{p.submit(), p.submit(), p.submit()};
  p.sim.cancel(calls[1]);
  p["step"].finish(1ms, {Code::internal, "a bad row"});
  p["step"].finish(1ms, {Code::internal, "a bad row"});
  p["step"].finish();
  REQUIRE(p.says(calls[0], "a bad row"));
  REQUIRE(p.sim.code(calls[2]) == Code::ok);
  REQUIRE(p.sim.core.open_calls() == 0);
}

TEST_CASE("batch holds no more than its bytes") {
  Pipeline p;
  add_batched_step(p, {1 << 30});
  const Shape half{StepBatcher::max_bytes / 2 / sizeof(std::int32_t)};
  p.submit(0, half);
  p.submit(0, half);
  REQUIRE(next_shape(p["step"]) == Shape{2 * half[0]});
}

TEST_CASE("side batch may outgrow the backlog and goes when its pipeline is replaced") {
  Pipeline p(2);
  add_side_step(p, "Y", {100});
  for (int count = 0; count < 5; ++count) {
    const CallId call = p.submit();
    p["main"].finish();
    REQUIRE(p.sim.code(call) == Code::ok);
  }
  p.sim.advance(1h);
  REQUIRE(p["side"].is_idle());
  p.sim.core.publish("p", {});
  p.sim.core.run_until_idle();
  REQUIRE(next_shape(p["side"]) == Shape{5});
  p["side"].finish();
  REQUIRE(p.graph_scheduler().backlog() == 0);
  REQUIRE(p.sim.core.memory_limiter()->bytes == 0);
}

TEST_CASE("one kind too many sends the oldest batch") {
  Pipeline p;
  add_batched_step(p, {100});
  p.graph_scheduler();
  for (std::int64_t kind = 0; std::cmp_less_equal(kind, StepBatcher::max_kinds); ++kind) {
    REQUIRE(p["step"].is_idle());
    p.sim.submit(p.model, {kind + 1}, {.id = "", .parameters = {{"k", kind}}, .sequence_id = {}});
  }
  REQUIRE(next_shape(p["step"]) == Shape{1});
}

TEST_CASE("side batchs failure is not quoted to a caller") {
  Pipeline p;
  add_side_step(p, "Y", {2});
  const Ids calls{p.submit(), p.submit()};
  p["side"].finish(1ms, {Code::internal, "the rows were 1 and 2"});
  for (const CallId call : calls) {
    p["main"].finish();
    REQUIRE(p.sim.code(call) == Code::ok);
  }
}

TEST_CASE("step that is cancelled with its request counts as a failure") {
  Pipeline p;
  const NodeIndex step = p.step("hung");
  p.wire(Graph::input, step, "X", "X");
  p.wire(step, p.output(), "Y", "Y");
  const CallId call = p.submit();
  p.sim.advance(7us);
  p.sim.cancel(call);
  const DurationCounter& failure = p.graph_scheduler().node_statistics(step).failure;
  REQUIRE(failure.count == 1);
  REQUIRE(failure.ns == 7000);
}

TEST_CASE("feeds join by key within their window however many wait") {
  Pipeline p(2);
  const NodeIndex data = p.graph.add({EntryNode{}, "", Join::inner, 100});
  const NodeIndex go = p.graph.add({EntryNode{}, "", Join::inner, 100});
  const NodeIndex step = p.step("step");
  p.wire(data, step, "X", "X");
  p.graph.connect({.source = go, .target = step, .is_trigger = true});
  for (const char* key : {"a", "b", "c"}) p.feed(data, key, "X");
  REQUIRE(p.graph_scheduler().backlog() == 0);
  p.feed(go, "a", "go");
  REQUIRE(p["step"].batches().size() == 1);
  p["step"].finish();
  p.sim.advance(100us);
  p.feed(go, "b", "go");
  REQUIRE(p["step"].is_idle());
}

TEST_CASE("split follows its weights") {
  Pipeline p(0);
  const NodeIndex split = p.graph.add({SplitNode{{80, 0, 20}}});
  const NodeIndex output = p.output(Join::any);
  p.wire(Graph::input, split, "X", "X");
  for (std::uint32_t port = 0; port < 3; ++port) {
    p.graph.connect({split, output, {{"X", text(port)}}, false, port});
  }
  std::map<std::string, int> counts;
  for (int count = 0; count < 5000; ++count)
    ++counts[p.sim.responses.at(p.submit()).outputs[0].name];
  REQUIRE(counts["1"] == 0);
  REQUIRE(std::abs(counts["2"] - 1000) < 100);
}

TEST_CASE("collect gives the first hard failure in listed order") {
  for (const bool is_hard : {false, true}) {
    Pipeline p(0);
    const NodeIndex all = p.graph.add({CollectNode{{"a", "b", "c"}, {is_hard, is_hard, is_hard}}});
    for (const char* name : {"a", "b", "c"}) {
      const NodeIndex step = p.graph.add({CallNode{name, latest_version, {}, OnError::yield}});
      p.workers[name] = &p.sim.add_worker(p.sim.add_model(name, x_to_y()));
      p.wire(Graph::input, step, "X", "X");
      p.graph.connect({.source = step, .target = all, .takes_rest = true, .only = Only::either});
    }
    p.graph.connect(
        {.source = all, .target = p.output(), .takes_rest = true, .only = Only::either});
    const CallId call = p.submit();
    p["c"].finish(1ms, {Code::internal, "c"});
    p["b"].finish(1ms, {Code::internal, "b"});
    p["a"].finish();
    const Response& response = p.sim.responses.at(call);
    REQUIRE((is_hard ? response.status.message == "b" : response.outputs.at(0).name == "a.Y"));
  }
}

// Random joins, triggers, cycles and missing tensors, under failures, cancels and passing time.
TEST_CASE("any pipeline answers each request once and leaves nothing open") {
  for (std::uint32_t seed = 0; seed < 300; ++seed) {
    std::minstd_rand random(seed + 1);
    const auto below = [&](std::size_t limit) { return random() % limit; };
    Pipeline p(3, 3);
    std::vector<NodeIndex> nodes{Graph::input};
    for (std::size_t count = 2 + below(6); count != 0; --count) {
      const auto join = static_cast<Join>(below(3));
      nodes.push_back(p.graph.add({PassNode{}, "", join, below(2) * 50}));
      const NodeIndex step = p.step(text("s", count));
      p.wire(nodes.back(), step, "X", "X");
      nodes.push_back(step);
    }
    nodes.push_back(p.output(static_cast<Join>(below(3)), below(2) * 50));
    for (std::size_t place = 1; place < nodes.size(); place += 2) {
      for (std::size_t count = 1 + below(2); count != 0; --count) {
        const std::size_t from = 2 * below((below(5) == 0 ? nodes.size() : place + 1) / 2);
        const char* name = below(8) == 0 ? "absent" : from == 0 ? "X" : "Y";
        p.graph.connect({nodes[from],
                         nodes[place],
                         {{name, "X"}},
                         false,
                         0,
                         Only::success,
                         true,
                         count == 2 && below(2) == 0,
                         static_cast<Hold>(below(2))});
      }
    }

    std::set<CallId> owed;
    const auto work = [&](FakeWorker& worker) {
      if (worker.is_idle()) return false;
      worker.finish(1ms, below(10) == 0 ? Status{Code::internal, "broken"} : Status{});
      return true;
    };
    for (int event = 0; event < 100; ++event) {
      const std::size_t kind = below(10);
      if (kind < 2) {
        owed.insert(p.submit());
      } else if (kind == 2) {
        p.sim.advance(microseconds(below(40)));
      } else if (kind == 3 && !owed.empty()) {
        p.sim.cancel(owed.extract(std::prev(owed.end())).value());
      } else {
        work(*std::next(p.sim.workers.begin(), static_cast<long>(below(p.sim.workers.size()))));
      }
    }
    while (std::ranges::any_of(p.sim.workers, work)) {
    }
    REQUIRE(std::ranges::all_of(owed, [&](CallId call) { return p.sim.responses.contains(call); }));
    REQUIRE(p.sim.core.open_calls() == 0);
    REQUIRE(p.graph_scheduler().backlog() == 0);
    REQUIRE(p.sim.core.timers().next_due() == never);
  }
}
