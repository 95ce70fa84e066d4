// The sequence batcher's rules, one at a time.
#include "sequence_models.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

using Batches = std::vector<Ids>;

struct Bench {
  explicit Bench(SequenceOptions options, std::uint32_t max_batch_size = 4)
      : model(add_stateful(sim, "m", x_to_y(max_batch_size), std::move(options))),
        worker(sim.core, model) {}

  CallId send(std::uint64_t id, Flags flags = goes_on, std::int32_t x = 1, std::int64_t size = 1) {
    return sim.submit(model, filled("X", {1, size}, x), in_sequence(id, flags));
  }
  // Starts these sequences, one after another.
  void open(std::initializer_list<std::uint64_t> ids) {
    for (const std::uint64_t id : ids) {
      send(id, starts);
      worker.finish();
    }
  }
  bool says(CallId call, std::string_view part) const {
    return sim.responses.at(call).status.message.find(part) != std::string::npos;
  }

  Simulation sim;
  std::shared_ptr<SequenceScheduler> model;
  StatefulWorker worker;
};

}  // namespace

TEST_CASE("a direct sequence keeps its place in the batch and the lowest free one is reused") {
  Bench bench({.slots = 4});
  bench.open({1, 2, 3});
  const CallId third = bench.send(3);
  REQUIRE(bench.worker.batches() == Batches{{0, 0, third}});
  const CallId last = bench.send(2, ends);
  const CallId first = bench.send(1);
  bench.worker.finish();
  REQUIRE(bench.worker.batches() == Batches{{first, last}});
  bench.worker.finish();
  const CallId newcomer = bench.send(9, starts);
  REQUIRE(bench.worker.batches() == Batches{{0, newcomer}});
}

TEST_CASE("a direct batch waits for its share of the slots exactly until its delay") {
  Bench bench({.slots = 4, .min_utilization = 0.5, .max_delay_us = 100});
  const CallId one = bench.send(1, starts);
  bench.sim.advance(99us);
  REQUIRE(bench.worker.is_idle());
  bench.sim.advance(1us);
  REQUIRE(bench.worker.batches() == Batches{{one}});
  bench.worker.finish();
  const Ids both{bench.send(1), bench.send(2, starts)};
  REQUIRE(bench.worker.batches() == Batches{both});
}

TEST_CASE("a direct request of another shape goes next however busy the lower slots are") {
  Bench bench({.slots = 4});
  bench.open({1, 2});
  bench.send(1);
  const CallId wide = bench.send(2, goes_on, 1, 5);
  bench.send(1);
  bench.worker.finish();
  REQUIRE(bench.worker.batches() == Batches{{0, wide}});
}

TEST_CASE("an oldest batch has a preferred size and one request of each sequence") {
  Bench bench({.is_direct = false, .slots = 8, .max_delay_us = 100, .preferred_sizes = {2}});
  const Ids calls{bench.send(1, starts), bench.send(1), bench.send(1)};
  REQUIRE(bench.worker.is_idle());
  const CallId other = bench.send(2, starts);
  REQUIRE(bench.worker.batches() == Batches{{calls[0], other}});
  bench.worker.finish();
  REQUIRE(bench.worker.is_idle());
  bench.sim.advance(100us);
  REQUIRE(bench.worker.batches() == Batches{{calls[1]}});
}

TEST_CASE("a quick worker is offered other sequences ahead but never the same one") {
  Bench bench(with_state({.is_direct = false, .slots = 8}), 1);
  bench.send(1, starts);
  bench.worker.finish(10us);
  const Ids calls{bench.send(1), bench.send(1), bench.send(2, starts), bench.send(3, starts)};
  REQUIRE(bench.worker.batches() == Batches{{calls[0]}, {calls[2]}, {calls[3]}});
}

TEST_CASE("states of different shapes share a batch only if the backend does not join them") {
  for (const bool joins : {true, false}) {
    Bench bench(with_state({.is_direct = false, .slots = 8, .joins_states = joins}));
    bench.send(1, starts);
    bench.send(1);
    bench.send(2, starts);
    bench.worker.finish(1ms, {}, 3);
    REQUIRE(bench.worker.next_rows().size() == (joins ? 1 : 2));
  }
}

TEST_CASE("the backlog is served in order and its wait is not idle time") {
  Bench bench({.max_idle_us = 100});
  bench.open({1});
  const Ids waiting{bench.send(2, starts), bench.send(3, starts)};
  bench.sim.advance(99us);
  REQUIRE(bench.worker.is_idle());
  REQUIRE(bench.model->waiting() == 2);
  bench.sim.advance(1us);
  REQUIRE(bench.worker.batches() == Batches{{waiting[0]}});
  REQUIRE(bench.says(bench.send(1), "timed out"));
  bench.sim.advance(1s);
  bench.worker.finish();
  bench.sim.advance(99us);
  bench.send(2, ends);
  const CallId again = bench.send(2, starts);
  bench.worker.finish();
  REQUIRE(bench.worker.batches() == Batches{{waiting[1]}});
  REQUIRE(!bench.sim.responses.contains(again));
}

TEST_CASE("a timeout in the backlog fails the whole sequence") {
  Bench bench({});
  bench.open({1});
  const CallId first = bench.send(2, starts);
  Context hurried = in_sequence(std::uint64_t{2});
  hurried.timeout_us = 50;
  const CallId second = bench.sim.submit(bench.model, {1, 1}, hurried);
  bench.sim.advance(50us);
  REQUIRE(bench.sim.code(first) == Code::unavailable);
  REQUIRE(bench.sim.code(second) == Code::unavailable);
  REQUIRE(bench.says(bench.send(2), "waited for a slot"));
}

TEST_CASE("a cancel ends its sequence after the requests before it") {
  Bench bench(with_state({}));
  const Ids calls{bench.send(1, starts, 5), bench.send(1), bench.send(1), bench.send(1, ends),
                  bench.send(1, starts, 7)};
  bench.sim.cancel(calls[2]);
  REQUIRE(bench.sim.code(calls[3]) == Code::cancelled);
  for (int i = 0; i < 3; ++i) bench.worker.finish();
  REQUIRE(bench.sim.values[calls[1]] == std::vector{6});
  REQUIRE(bench.sim.values[calls[4]] == std::vector{7});
}

TEST_CASE("a cancelled request that is running keeps its slot until the worker is done") {
  Bench bench({});
  const CallId running = bench.send(1, starts);
  bench.worker.claim();
  const CallId next = bench.send(2, starts);
  bench.sim.cancel(running);
  REQUIRE(bench.worker.cancelled == Ids{running});
  REQUIRE(bench.worker.batches() == Batches{{running}});
  REQUIRE(bench.says(bench.send(1), "cancelled"));
  bench.worker.finish();
  REQUIRE(bench.worker.batches() == Batches{{next}});
}

TEST_CASE("a dead workers sequences end but for those that had not begun") {
  Bench bench({.slots = 4});
  bench.open({1, 2});
  const CallId running = bench.send(1);
  bench.worker.claim();
  const CallId fresh = bench.send(3, starts);
  bench.worker.die();
  REQUIRE(bench.sim.code(running) == Code::internal);
  REQUIRE(bench.says(running, "worker died"));
  REQUIRE(bench.says(bench.send(2), "worker died"));
  bench.worker.revive();
  REQUIRE(bench.worker.batches() == Batches{{fresh}});
}

TEST_CASE("after a start that failed the model is told to start again") {
  Bench bench({});
  bench.send(1, starts);
  bench.send(1);
  bench.send(1);
  bench.worker.finish(1ms, {Code::internal, "no"});
  REQUIRE(bench.worker.next_rows()[0].is_start);
  bench.worker.finish();
  REQUIRE(!bench.worker.next_rows()[0].is_start);
}

TEST_CASE("a replaced version has its open sequences until they start again or it is unloaded") {
  Bench bench({.slots = 4});
  bench.open({1, 2});
  const auto newer = add_stateful(bench.sim, "m", x_to_y(4), {});
  ModelRegistry& registry = bench.sim.core.registry();
  const auto find = [&](std::uint64_t id, Flags flags) {
    return registry.find("m", latest_version, in_sequence(id, flags));
  };
  REQUIRE(find(1, goes_on) == bench.model);
  REQUIRE(find(3, goes_on) == newer);
  REQUIRE(find(1, starts) == newer);
  REQUIRE(find(1, goes_on) == newer);
  REQUIRE(bench.model->backlog() == 1);
  registry.publish("m", {});
  REQUIRE(find(2, goes_on) == nullptr);
  REQUIRE(bench.model->backlog() == 0);
}
