// When a worker counts as having only calls that nobody waits for.
#include "sequence_models.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

constexpr Duration not_at_all{};

// Looks now and an hour later, as the server's watchdog would.
Duration abandoned_in_an_hour(Simulation& sim, Scheduler& model, const Worker& worker) {
  model.time_abandoned(worker, sim.core.now());
  sim.advance(1h);
  return model.time_abandoned(worker, sim.core.now());
}

}  // namespace

TEST_CASE("batch is abandoned only once its last caller has gone") {
  Simulation sim;
  const auto model = sim.add_model("m", x_to_y(4), {.has_dynamic_batching = true});
  const CallId leaves = sim.submit(model, {1, 1});
  sim.submit(model, filled("X", {1, 1}), {}, {}, sim.core.now() + 150min);
  FakeWorker& worker = sim.add_worker(model);
  REQUIRE(worker.next_calls().size() == 2);
  worker.claim();
  REQUIRE(abandoned_in_an_hour(sim, *model, worker) == not_at_all);
  sim.cancel(leaves);
  REQUIRE(abandoned_in_an_hour(sim, *model, worker) == not_at_all);
  sim.advance(30min);  // the other's deadline
  REQUIRE(abandoned_in_an_hour(sim, *model, worker) == 1h);
  worker.finish();
  REQUIRE(abandoned_in_an_hour(sim, *model, worker) == not_at_all);
}

TEST_CASE("calls that would outlive a hung worker do not keep it") {
  Simulation sim;
  const auto model = sim.add_model("m", x_to_y());
  FakeWorker& worker = sim.add_worker(model);
  sim.submit(model);
  worker.finish(1us);
  const CallId hung = sim.submit(model);
  worker.claim();
  sim.cancel(hung);
  const CallId ahead = sim.submit(model);
  REQUIRE(worker.batches().size() == 2);
  sim.advance(1s);
  const CallId queued = sim.submit(model);
  REQUIRE(abandoned_in_an_hour(sim, *model, worker) == 1h);

  worker.die();
  worker.revive();
  while (!worker.is_idle()) worker.finish();
  REQUIRE(sim.code(ahead) == Code::ok);
  REQUIRE(sim.code(queued) == Code::ok);
}

TEST_CASE("time starts again with each abandoned batch") {
  Simulation sim;
  const auto model = sim.add_model("m", x_to_y());
  FakeWorker& worker = sim.add_worker(model);
  for (int round = 0; round < 2; ++round) {
    const CallId call = sim.submit(model);
    worker.claim();
    sim.cancel(call);
    REQUIRE(abandoned_in_an_hour(sim, *model, worker) == 1h);
    worker.finish();
  }
}

TEST_CASE("stream that outlasts its batch counts as waiting") {
  Simulation sim;
  Signature signature = x_to_y();
  signature.is_decoupled = true;
  const auto model = sim.add_model("m", signature);
  FakeWorker& worker = sim.add_worker(model);
  const CallId stream = sim.submit(model);
  worker.claim();
  worker.leave_open();
  const CallId hung = sim.submit(model);
  worker.claim();
  sim.cancel(hung);
  REQUIRE(abandoned_in_an_hour(sim, *model, worker) == not_at_all);
  sim.cancel(stream);
  REQUIRE(abandoned_in_an_hour(sim, *model, worker) == 1h);
  worker.leave_open();  // and neither stream ever ends
  REQUIRE(abandoned_in_an_hour(sim, *model, worker) == 1h);
}

TEST_CASE("sequence that needs a hung workers state counts as waiting but a new one does not") {
  Simulation sim;
  const auto model = add_stateful(sim, "m", x_to_y(4), {.slots = 4, .max_idle_us = 1ULL << 40});
  StatefulWorker worker(sim.core, model);
  const auto send = [&](std::uint64_t id, Flags flags) {
    return sim.submit(model, filled("X", {1, 1}), in_sequence(id, flags));
  };
  send(1, starts);
  worker.finish();
  const CallId hung = send(2, starts);
  worker.claim();
  sim.cancel(hung);
  const CallId going_on = send(1, goes_on);
  const CallId beginning = send(3, starts);
  REQUIRE(abandoned_in_an_hour(sim, *model, worker) == not_at_all);
  sim.cancel(going_on);
  REQUIRE(abandoned_in_an_hour(sim, *model, worker) == 1h);

  worker.die();
  worker.revive();
  worker.finish();
  REQUIRE(sim.code(beginning) == Code::ok);
}
