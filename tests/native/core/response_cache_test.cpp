// The response cache's size limit, and the answers that it must not keep.
#include <random>

#include "simulation.h"

namespace pyruntime::testing {
namespace {

// One cached model with one worker.
struct Cached {
  explicit Cached(std::size_t capacity = 1 << 20) {
    simulation.core.open_cache(capacity, [] { return Instant(); });
    model->enable_cache();
  }

  // Whether the model had to run.
  bool runs(std::int32_t x, std::int64_t count = 1) {
    const CallId call = simulation.submit(model, filled("X", {count}, x));
    const bool has_run = !worker.is_idle();
    if (has_run) worker.finish();
    REQUIRE(first_value(simulation.responses.at(call).outputs.at(0)) == x + 1);
    return has_run;
  }
  const ResponseCache& cache() const { return *simulation.core.cache(); }

  Simulation simulation;
  std::shared_ptr<Scheduler> model = simulation.add_model("m", x_to_y());
  FakeWorker& worker = simulation.add_worker(model);
};

}  // namespace

TEST_CASE("cache stays within its size and answers rightly") {
  Cached cached(20'000);
  std::mt19937 random(1);  // NOLINT(cert-msc*): a failure must replay
  int hits = 0;
  for (int round = 0; round < 5000; ++round) {
    const auto x = static_cast<std::int32_t>(random() % 40);
    hits += cached.runs(x, 1 + (2 * x * x)) ? 0 : 1;
    REQUIRE(cached.cache().bytes() <= 20'000);
  }
  REQUIRE(hits > 0);
  cached.simulation.core.publish("m", {});
  REQUIRE(cached.cache().bytes() == 0);
  REQUIRE(cached.cache().size() == 0);
}

TEST_CASE("cache keeps no answer to a cancelled call") {
  Cached cached;
  const CallId call = cached.simulation.submit(cached.model);
  cached.worker.claim();
  cached.simulation.cancel(call);
  cached.worker.finish();
  REQUIRE(cached.runs(0));
  REQUIRE(!cached.runs(0));
}

TEST_CASE("cache keeps no answer from a model that was replaced") {
  Cached cached;
  cached.simulation.submit(cached.model);
  cached.simulation.core.publish("m", {});
  cached.worker.finish();
  REQUIRE(cached.runs(0));
  REQUIRE(cached.cache().size() == 0);
}

TEST_CASE("cache keeps its entries when another model is loaded") {
  Cached cached;
  REQUIRE(cached.runs(0));
  cached.simulation.core.publish("other", {});
  REQUIRE(!cached.runs(0));
}

}  // namespace pyruntime::testing
