// Which calls an overloaded model drops, and how many it then answers in time.
#include "simulation.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

// Models whose batches each take a fixed time, under requests that have deadlines.
struct Shop {
  struct Stand {
    FakeWorker& worker;
    Duration cost;
    Duration spent{};
  };

  std::shared_ptr<Model> add(const std::string& name, Duration cost, std::uint32_t batch = 0,
                             int instances = 1) {
    auto model = sim.add_model(name, x_to_y(batch), {.has_dynamic_batching = batch != 0});
    while (instances-- != 0) stands.push_back({sim.add_worker(model), cost});
    return model;
  }

  CallId ask(const std::shared_ptr<Model>& model, Duration time) {
    const Shape shape = model->signature().batches() ? Shape{1, 1} : Shape{1};
    return sim.submit(model, filled("X", shape), {}, {}, after(sim.core.now(), time));
  }

  void run(Duration time) {
    for (; time > 0ms; time -= 1ms) {
      for (Stand& stand : stands) {
        if (stand.worker.is_idle()) continue;
        stand.worker.claim();
        stand.spent += 1ms;
      }
      sim.advance(1ms);
      for (Stand& stand : stands) {
        if (stand.spent >= stand.cost) stand.worker.finish(std::exchange(stand.spent, {}));
      }
    }
  }

  void warm(const std::shared_ptr<Model>& model) {
    for (int count = 0; count < 16; ++count) {
      const CallId call = ask(model, 1h);
      while (!sim.responses.contains(call)) run(1ms);
    }
  }

  // Of a second's requests, those that are answered with `spare` time left.
  std::size_t flood(const std::shared_ptr<Model>& model, Duration gap, Duration time,
                    Duration spare = 5ms) {
    std::map<CallId, Instant> open;
    std::size_t good = 0;
    for (Duration passed{}; passed < 1s || !open.empty(); passed += 1ms) {
      if (passed < 1s && passed % gap == 0ms) open[ask(model, time)] = sim.core.now() + time;
      run(1ms);
      std::erase_if(open, [&](const auto& call) {
        if (!sim.responses.contains(call.first)) return false;
        const Code code = sim.code(call.first);
        REQUIRE((code == Code::ok || code == Code::deadline_exceeded));
        if (code == Code::ok && sim.core.now() + spare <= call.second) ++good;
        return true;
      });
    }
    return good;
  }

  Simulation sim;
  std::vector<Stand> stands;
};

Graph chain(const std::vector<std::string>& models, GraphRules rules = {"ensemble"},
            OnError on_error = OnError::end) {
  Graph graph(std::move(rules));
  NodeIndex last = Graph::input;
  for (const std::string& name : models) {
    const NodeIndex step = graph.add({CallNode{name, latest_version, {"Y"}, on_error}, name});
    graph.connect({last, step, {{last == Graph::input ? "X" : "Y", "X"}}});
    last = step;
  }
  graph.connect({last, graph.add({OutputNode{}}), {{"Y", "Y"}}});
  return graph;
}

}  // namespace

TEST_CASE("overloaded model answers in time as often as it can answer") {
  for (const Duration time : {25ms, 50ms, 200ms}) {
    Shop shop;
    const auto model = shop.add("m", 9ms);
    shop.warm(model);
    REQUIRE(shop.flood(model, 3ms, time) >= 108);
  }
}

TEST_CASE("overloaded batches on several instances are answered in time") {
  Shop shop;
  const auto model = shop.add("m", 24ms, 4, 2);
  shop.warm(model);
  REQUIRE(shop.flood(model, 1ms, 100ms) >= 320);
}

TEST_CASE("overloaded step leaves time for the steps after it") {
  for (const std::uint32_t max_backlog : {0, 100}) {
    Shop shop;
    shop.add("front", 1ms);
    shop.add("narrow", 9ms);
    shop.add("long", 100ms, 0, 16);
    shop.sim.add_graph("inner", x_to_y(), chain({"front", "narrow"}));
    const GraphRules rules{.kind = "graph", .max_backlog = max_backlog};
    const auto graph =
        shop.sim.add_graph("outer", x_to_y(), chain({"inner", "long"}, rules, OnError::yield));
    shop.warm(graph);
    REQUIRE(shop.flood(graph, 3ms, 160ms) >= 108);
  }
}

TEST_CASE("burst that can be answered in time loses nothing") {
  Shop shop;
  const auto model = shop.add("m", 10ms);
  shop.warm(model);
  Ids calls;
  while (calls.size() < 20) calls.push_back(shop.ask(model, 201ms));
  shop.run(200ms);
  for (const CallId call : calls) REQUIRE(shop.sim.code(call) == Code::ok);
}

TEST_CASE("slow first batch or outlier drops nothing") {
  Shop shop;
  const auto model = shop.add("m", 1s);
  for (int round = 0; round < 2; ++round) {
    shop.stands[0].cost = 1s;
    shop.ask(model, 1h);
    shop.run(1s);
    shop.stands[0].cost = 2ms;
    Ids calls;
    while (calls.size() < 9) calls.push_back(shop.ask(model, 20ms));
    shop.run(20ms);
    for (const CallId call : calls) REQUIRE(shop.sim.code(call) == Code::ok);
  }
}

TEST_CASE("idle model runs what its estimate calls hopeless") {
  Shop shop;
  const auto model = shop.add("m", 100ms);
  shop.warm(model);
  shop.stands[0].cost = 2ms;
  const Ids calls{shop.ask(model, 20ms), shop.ask(model, 20ms), shop.ask(model, 20ms)};
  shop.run(20ms);
  for (const CallId call : calls) REQUIRE(shop.sim.code(call) == Code::ok);
}

TEST_CASE("only a call with a deadline and a successor is dropped") {
  Shop shop;
  const auto model = shop.add("m", 10ms);
  shop.warm(model);
  shop.ask(model, 1h);
  const CallId hopeless = shop.ask(model, 15ms);
  const CallId patient = shop.sim.submit(model);
  const CallId last = shop.ask(model, 25ms);
  shop.run(10ms);
  REQUIRE(shop.sim.code(hopeless) == Code::deadline_exceeded);
  shop.run(10ms);
  REQUIRE(shop.sim.code(patient) == Code::ok);
  REQUIRE(shop.stands[0].worker.batches() == std::vector<Ids>{{last}});
}

TEST_CASE("step that an answer can do without is not dropped") {
  Shop shop;
  const auto slow = shop.add("slow", 30ms);
  shop.add("quick", 20ms, 0, 8);
  shop.warm(slow);
  Graph graph(GraphRules{.kind = "pipeline", .max_backlog = 100});
  const NodeIndex first = graph.add({CallNode{"slow", latest_version, {"Y"}}, "slow"});
  const NodeIndex second = graph.add({CallNode{"quick", latest_version, {"Y"}}, "quick"});
  const NodeIndex output = graph.add({OutputNode{}, "", Join::any});
  for (const NodeIndex step : {first, second}) {
    graph.connect({Graph::input, step, {{"X", "X"}}});
    graph.connect({step, output, {{"Y", "Y"}}});
  }
  const auto either = shop.sim.add_graph("either", x_to_y(), graph);
  REQUIRE(shop.flood(either, 20ms, 25ms) == 50);
  shop.run(1s);
  REQUIRE(slow->statistics().fail.count == 0);
}
