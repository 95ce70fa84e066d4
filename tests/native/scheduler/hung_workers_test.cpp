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

TEST(batch_is_abandoned_only_once_its_last_caller_has_gone) {
  Simulation sim;
  const auto model = sim.add_model("m", x_to_y(4), {.batches = true});
  const CallId leaves = sim.submit(model, {1, 1});
  sim.submit(model, filled("X", {1, 1}), {}, {}, sim.core.now() + 150min);
  FakeWorker& worker = sim.add_worker(model);
  CHECK(worker.next_calls().size() == 2);
  worker.claim();
  CHECK(abandoned_in_an_hour(sim, *model, worker) == not_at_all);
  sim.cancel(leaves);
  CHECK(abandoned_in_an_hour(sim, *model, worker) == not_at_all);
  sim.advance(30min);  // the other's deadline
  CHECK(abandoned_in_an_hour(sim, *model, worker) == 1h);
  worker.finish();
  CHECK(abandoned_in_an_hour(sim, *model, worker) == not_at_all);
}

TEST(calls_that_would_outlive_a_hung_worker_do_not_keep_it) {
  Simulation sim;
  const auto model = sim.add_model("m", x_to_y());
  FakeWorker& worker = sim.add_worker(model);
  sim.submit(model);
  worker.finish(1us);
  const CallId hung = sim.submit(model);
  worker.claim();
  sim.cancel(hung);
  const CallId ahead = sim.submit(model);
  CHECK(worker.batches().size() == 2);
  sim.advance(1s);
  const CallId queued = sim.submit(model);
  CHECK(abandoned_in_an_hour(sim, *model, worker) == 1h);

  worker.die();
  worker.revive();
  while (!worker.is_idle()) worker.finish();
  CHECK(sim.code(ahead) == Code::ok && sim.code(queued) == Code::ok);
}

TEST(time_starts_again_with_each_abandoned_batch) {
  Simulation sim;
  const auto model = sim.add_model("m", x_to_y());
  FakeWorker& worker = sim.add_worker(model);
  for (int round = 0; round < 2; ++round) {
    const CallId call = sim.submit(model);
    worker.claim();
    sim.cancel(call);
    CHECK(abandoned_in_an_hour(sim, *model, worker) == 1h);
    worker.finish();
  }
}

TEST(stream_that_outlasts_its_batch_counts_as_waiting) {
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
  CHECK(abandoned_in_an_hour(sim, *model, worker) == not_at_all);
  sim.cancel(stream);
  CHECK(abandoned_in_an_hour(sim, *model, worker) == 1h);
  worker.leave_open();  // and neither stream ever ends
  CHECK(abandoned_in_an_hour(sim, *model, worker) == 1h);
}

TEST(sequence_that_needs_a_hung_workers_state_counts_as_waiting_but_a_new_one_does_not) {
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
  CHECK(abandoned_in_an_hour(sim, *model, worker) == not_at_all);
  sim.cancel(going_on);
  CHECK(abandoned_in_an_hour(sim, *model, worker) == 1h);

  worker.die();
  worker.revive();
  worker.finish();
  CHECK(sim.code(beginning) == Code::ok);
}
