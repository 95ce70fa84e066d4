// Which calls form a batch, for models that pad, and for models whose costs have been measured.
#include <functional>
#include <random>

#include "simulation.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

using Cost = std::function<Duration(std::int64_t rows, std::int64_t length)>;

Duration transformer_on_cpu(std::int64_t rows, std::int64_t length) {
  return 1400us + 250us * rows * length;
}
Duration transformer_on_gpu(std::int64_t rows, std::int64_t length) {
  return 3ms + 1us * rows * length;
}
Duration recurrent_on_gpu(std::int64_t rows, std::int64_t length) {
  return (200us + 1us * rows) * length;
}
Duration trees(std::int64_t rows, std::int64_t) { return 237us + 1us * rows; }
Duration one_by_one(std::int64_t rows, std::int64_t) { return 10ms * rows; }

SchedulerOptions plain() { return {.has_dynamic_batching = true}; }
SchedulerOptions padded(std::int64_t max_length = 0, std::uint64_t max_tokens = 0) {
  return {.has_dynamic_batching = true, .padding = {{{"X"}}, max_length, max_tokens}};
}

// One model, whose batches take what `cost` says, give or take a fifth, with some far slower.
struct MeasuredModel {
  MeasuredModel(SchedulerOptions options, Cost true_cost, unsigned seed = 0)
      : model(sim.add_model("m", x_to_y(32), std::move(options))),
        cost(std::move(true_cost)),
        random(seed) {}

  CallId ask(std::int64_t length, std::uint64_t priority = 0) {
    Context context;
    context.priority = priority;
    return sim.submit(model, Shape{1, length}, context);
  }

  Ids ask_all(std::initializer_list<std::int64_t> lengths) {
    Ids ids;
    for (const std::int64_t length : lengths) ids.push_back(ask(length));
    return ids;
  }

  Ids next_batch() { return sim.add_worker(model).batches().at(0); }

  // Keeps 16 requests open, with lengths from `least` to `most`, and ends with none and no worker.
  // Of the later half of the batches, it notes the mean size, and the share of time saved.
  void serve(std::int64_t least, std::int64_t most, int batches = 600) {
    FakeWorker& worker = sim.add_worker(model);
    Duration spent{};
    Duration alone{};
    std::size_t calls = 0;
    for (int count = 0; count < batches || !worker.is_idle(); ++count) {
      while (count < batches && model->open_calls() < 16) {
        ask(least + static_cast<std::int64_t>(random() % static_cast<unsigned>(most - least + 1)));
      }
      const bool is_noted = count >= batches / 2 && count < batches;
      const auto batch = worker.next_calls();
      std::int64_t longest = 0;
      for (const Call* call : batch) {
        // Every batch takes the oldest call, so none waits for more batches than there are calls.
        REQUIRE(count - first_seen.try_emplace(call->id, count).first->second <= 16);
        longest = std::max(longest, call->request.inputs[0].shape[1]);
        if (is_noted) alone += cost(1, call->request.inputs[0].shape[1]);
      }
      const Duration took = cost(std::ssize(batch), longest);
      if (is_noted) spent += took;
      if (is_noted) calls += batch.size();
      for (CallId id = batch[0]->id; id < batch[0]->id + model->open_calls(); ++id) {
        first_seen.try_emplace(id, count);
      }
      const auto percent = static_cast<int>(random() % 50 == 0 ? 1000 : 80 + random() % 41);
      worker.claim();
      worker.finish(stall + took * percent / 100);
    }
    worker.die();
    mean_size = static_cast<double>(calls) * 2 / batches;
    saved = 1 - std::chrono::duration<double>(spent) / alone;
  }

  Simulation sim;
  std::shared_ptr<Scheduler> model;
  Cost cost;
  std::mt19937 random;
  std::map<CallId, int> first_seen;
  Duration stall{};  // for which each batch waits for a core
  double mean_size = 0;
  double saved = 0;
};

// Has `calls` requests wait, then gives the model two idle instances at once.
std::vector<std::size_t> shares_of(MeasuredModel& measured, int calls) {
  while (calls-- != 0) measured.ask(8);
  FakeWorker& one = measured.sim.workers.emplace_back(measured.sim.core, measured.model);
  FakeWorker& other = measured.sim.add_worker(measured.model);
  const auto taken = [](FakeWorker& worker) {
    return worker.is_idle() ? 0 : worker.next_calls().size();
  };
  return {taken(one), taken(other)};
}

}  // namespace

TEST_CASE("padded batch takes the head and the lengths nearest to it") {
  MeasuredModel m(padded(), transformer_on_cpu);
  const Ids ids = m.ask_all({10, 200, 12, 190, 9});
  REQUIRE(m.next_batch() == Ids{ids[0], ids[4], ids[2]});
  REQUIRE(m.next_batch() == Ids{ids[1], ids[3]});
}

TEST_CASE("padded batch stays within its budget of tokens, which no lone call is refused for") {
  MeasuredModel m(padded(0, 30), transformer_on_cpu);
  const Ids ids = m.ask_all({40, 9, 10, 10, 10, 40});
  REQUIRE(m.next_batch() == Ids{ids[0]});
  REQUIRE(m.next_batch() == Ids{ids[1], ids[2], ids[3]});
}

TEST_CASE("call that is empty or too long to pad joins only its equals") {
  MeasuredModel m(padded(10), transformer_on_cpu);
  const Ids ids = m.ask_all({11, 10, 11, 12, 0, 1});
  REQUIRE(m.next_batch() == Ids{ids[0], ids[2]});
  REQUIRE(m.next_batch() == Ids{ids[1]});
  REQUIRE(m.next_batch() == Ids{ids[3]});
  REQUIRE(m.next_batch() == Ids{ids[4]});
}

TEST_CASE("call is not passed over for one of lower priority, or when order is preserved") {
  SchedulerOptions options = padded();
  options.priority_levels = options.default_priority = 2;
  MeasuredModel levels(options, transformer_on_cpu);
  const Ids ids{levels.ask(10, 1), levels.ask(10, 2), levels.ask(200, 1), levels.ask(10, 1)};
  REQUIRE(levels.next_batch() == Ids{ids[0], ids[3]});

  options = padded();
  options.preserves_order = true;
  MeasuredModel ordered(options, transformer_on_cpu);
  const Ids in_order = ordered.ask_all({10, 11, 200, 10});
  REQUIRE(ordered.next_batch() == Ids{in_order[0], in_order[1]});
}

TEST_CASE("padded batch waits out its delay while it can grow") {
  SchedulerOptions options = padded();
  options.max_delay_us = 100;
  MeasuredModel m(options, transformer_on_cpu);
  FakeWorker& worker = m.sim.add_worker(m.model);
  const Ids ids = m.ask_all({10, 11});
  m.sim.advance(99us);
  REQUIRE(worker.is_idle());
  m.sim.advance(1us);
  REQUIRE(worker.batches() == std::vector<Ids>{ids});
}

TEST_CASE("batches settle at the size that pays, whatever the noise") {
  for (unsigned seed = 0; seed <= scaled(20); ++seed) {
    CAPTURE(seed);
    const auto served = [&](SchedulerOptions options, Cost cost, int least, int most) {
      MeasuredModel m(std::move(options), std::move(cost), seed);
      m.serve(least, most);
      return std::pair(m.mean_size, m.saved);
    };
    CHECK(served(plain(), trees, 8, 8).first > 7.5);
    CHECK(served(plain(), one_by_one, 8, 8).first < 2.5);
    CHECK(served(padded(), transformer_on_gpu, 5, 200).first > 7);
    CHECK(served(padded(), recurrent_on_gpu, 5, 200).second > 0.7);
    CHECK(served(padded(), transformer_on_cpu, 5, 30).second > 0.07);
    CHECK(served(padded(), transformer_on_cpu, 5, 250).second > -0.01);
  }
}

TEST_CASE("padding still pays when waiting for a core makes each run look costly") {
  MeasuredModel m(padded(), transformer_on_cpu);
  m.stall = 8ms;
  m.serve(5, 30);
  REQUIRE(m.saved > 0.07);
}

TEST_CASE("batches follow a cost that changes") {
  MeasuredModel m(plain(), one_by_one);
  m.serve(8, 8);
  m.cost = [](std::int64_t, std::int64_t) { return 10ms; };
  m.serve(8, 8, 1000);
  REQUIRE(m.mean_size > 7.5);
}

TEST_CASE("preferred sizes and delays hold even where a batch saves nothing") {
  for (const bool has_delay : {false, true}) {
    SchedulerOptions options = plain();
    if (has_delay) options.max_delay_us = 1;
    if (!has_delay) options.preferred_sizes = {2, 8};
    MeasuredModel m(options, one_by_one);
    FakeWorker& worker = m.sim.add_worker(m.model);
    for (int round = 0; round < 100; ++round) {
      const std::size_t calls = round % 2 == 0 ? 8 : 2;
      worker.die();
      while (m.model->waiting() < calls) m.ask(8);
      m.sim.advance(1us);
      worker.revive();
      REQUIRE(worker.next_calls().size() == calls);
      worker.finish(one_by_one(static_cast<std::int64_t>(calls), 8));
    }
  }
}

TEST_CASE("idle instances share the queue only where that is faster") {
  MeasuredModel heavy(plain(), [](std::int64_t rows, std::int64_t) { return 2ms + 1ms * rows; });
  heavy.serve(8, 8);
  REQUIRE(shares_of(heavy, 12) == std::vector<std::size_t>{6, 6});

  MeasuredModel light(plain(), trees);
  light.serve(8, 8);
  REQUIRE(shares_of(light, 12) == std::vector<std::size_t>{12, 0});
}

TEST_CASE("short text is not shed for the times of long ones") {
  MeasuredModel m(padded(), transformer_on_cpu);
  m.serve(5, 250);
  m.serve(200, 250, 20);
  FakeWorker& worker = m.sim.add_worker(m.model);
  m.ask(200);
  worker.claim();
  const Instant due = m.sim.core.now() + 30ms;
  const CallId brief = m.sim.submit(m.model, filled("X", {1, 5}), {}, {}, due);
  m.ask(200);
  m.sim.advance(1ms);
  worker.finish(50ms);
  REQUIRE(worker.batches().at(0).at(0) == brief);
}
