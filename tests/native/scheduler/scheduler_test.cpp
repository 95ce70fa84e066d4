// The default scheduler and the dynamic batcher, with their queue policies.
#include "simulation.h"

using namespace pyruntime;
using namespace pyruntime::testing;

namespace {

using Batches = std::vector<Ids>;

// Teaches the scheduler that the model is quick, so that it offers batches ahead.
void prove_quick(Simulation& sim, const std::shared_ptr<Scheduler>& model, FakeWorker& worker,
                 Shape shape = {1}) {
  sim.submit(model, std::move(shape));
  worker.finish(10us);
}

}  // namespace

TEST(default_scheduler_runs_one_request_at_a_time_in_order) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(8));
  const CallId first = sim.submit(model, {1, 4});
  const CallId second = sim.submit(model, {1, 4});
  FakeWorker& worker = sim.add_worker(model);
  CHECK(worker.batches() == Batches{{first}});
  worker.finish();
  CHECK(worker.batches() == Batches{{second}});
}

TEST(partial_batch_leaves_exactly_at_its_delay) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(8), {.batches = true, .max_delay_us = 100});
  FakeWorker& worker = sim.add_worker(model);
  const CallId first = sim.submit(model, {3, 4});
  sim.advance(99us);
  const CallId second = sim.submit(model, {1, 4});
  CHECK(worker.is_idle());
  sim.advance(1us);
  CHECK(worker.batches() == Batches{{first, second}});
}

TEST(preferred_size_leaves_without_waiting) {
  Simulation sim;
  auto model = sim.add_model(
      "m", x_to_y(8), {.batches = true, .preferred_sizes = {2, 6}, .max_delay_us = UINT64_MAX});
  FakeWorker& worker = sim.add_worker(model);
  const Ids pair{sim.submit(model, {1, 4}), sim.submit(model, {1, 4})};
  CHECK(worker.batches() == Batches{pair});

  Ids waiting;
  for (int i = 0; i < 7; ++i) waiting.push_back(sim.submit(model, {1, 4}));
  worker.finish();
  CHECK(worker.batches() == Batches{Ids(waiting.begin(), waiting.begin() + 6)});
  worker.finish();
  CHECK(worker.is_idle() && model->waiting() == 1);
}

TEST(batch_ends_at_the_maximum_or_at_another_shape) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(4), {.batches = true, .max_delay_us = 100});
  const Ids ids{sim.submit(model, {3, 4}), sim.submit(model, {2, 4}), sim.submit(model, {1, 4}),
                sim.submit(model, {1, 5})};
  FakeWorker& worker = sim.add_worker(model);
  CHECK(worker.batches() == Batches{{ids[0]}});
  worker.finish();
  CHECK(worker.batches() == Batches{{ids[1], ids[2]}});
}

TEST(ragged_inputs_share_a_batch) {
  Simulation sim;
  Signature signature = x_to_y(4);
  signature.inputs[0].is_ragged = true;
  auto model = sim.add_model("m", signature, {.batches = true});
  const Ids ids{sim.submit(model, {1, 4}), sim.submit(model, {1, 5})};
  CHECK(sim.add_worker(model).batches() == Batches{ids});
}

TEST(quick_worker_gets_batches_ahead_and_a_slow_one_does_not) {
  Simulation sim;
  auto quick = sim.add_model("quick", x_to_y());
  auto slow = sim.add_model("slow", x_to_y());
  FakeWorker& hare = sim.add_worker(quick);
  FakeWorker& tortoise = sim.add_worker(slow);
  prove_quick(sim, quick, hare);
  sim.submit(slow);
  tortoise.finish(200us);
  for (int i = 0; i < 50; ++i) {
    sim.submit(quick);
    sim.submit(slow);
  }
  CHECK(hare.batches().size() == 20);
  CHECK(tortoise.batches().size() == 1);
}

TEST(batch_that_could_grow_is_not_offered_ahead) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(2), {.batches = true});
  FakeWorker& worker = sim.add_worker(model);
  prove_quick(sim, model, worker, {1, 1});
  const CallId running = sim.submit(model, {1, 1});
  const CallId second = sim.submit(model, {1, 1});
  CHECK(worker.batches() == Batches{{running}});
  const CallId third = sim.submit(model, {1, 1});
  CHECK(worker.batches() == Batches{{running}, {second, third}});
}

TEST(urgent_call_overtakes_batches_offered_ahead) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(), {.priority_levels = 3, .default_priority = 2});
  FakeWorker& worker = sim.add_worker(model);
  prove_quick(sim, model, worker);
  const auto at = [&](std::uint64_t priority) {
    Context context;
    context.priority = priority;
    return sim.submit(model, Shape{1}, context);
  };
  const CallId running = at(3);
  const CallId low = at(3);
  const CallId beyond = at(9);
  const CallId urgent = at(1);
  CHECK(worker.batches() == Batches{{running}, {urgent}, {beyond}, {low}});
}

TEST(idle_instance_takes_batches_that_wait_behind_another) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y());
  FakeWorker& stuck = sim.add_worker(model);
  prove_quick(sim, model, stuck);
  const Ids ids{sim.submit(model), sim.submit(model)};
  stuck.claim();
  FakeWorker& sibling = sim.add_worker(model);
  CHECK(stuck.batches() == Batches{{ids[0]}} && sibling.batches() == Batches{{ids[1]}});
}

TEST(timeout_refuses_a_waiting_call_even_if_offered_and_spares_a_running_one) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(), {.default_policy = {.timeout_us = 100}});
  FakeWorker& worker = sim.add_worker(model);
  prove_quick(sim, model, worker);
  const Ids ids{sim.submit(model), sim.submit(model)};
  worker.claim();
  sim.advance(99us);
  CHECK(worker.batches().size() == 2);
  sim.advance(1us);
  CHECK(sim.code(ids[1]) == Code::unavailable);
  worker.finish();
  CHECK(sim.code(ids[0]) == Code::ok);
}

TEST(request_can_only_shorten_a_timeout_and_only_where_allowed) {
  const auto lasts_past_50us = [](QueuePolicy policy, std::uint64_t asked) {
    Simulation sim;
    Context context;
    context.timeout_us = asked;
    sim.submit(sim.add_model("m", x_to_y(), {.default_policy = policy}), Shape{1}, context);
    sim.advance(50us);
    return sim.responses.empty();
  };
  CHECK(!lasts_past_50us({.timeout_us = 100, .allows_override = true}, 10));
  CHECK(!lasts_past_50us({.timeout_us = 10, .allows_override = true}, 100));
  CHECK(lasts_past_50us({.timeout_us = 100, .allows_override = false}, 10));
  CHECK(lasts_past_50us({.timeout_us = 0, .allows_override = true}, 10));
}

TEST(delay_policy_moves_a_late_call_behind_the_others) {
  Simulation sim;
  auto model =
      sim.add_model("m", x_to_y(), {.default_policy = {.delays = true, .timeout_us = 100}});
  const CallId late = sim.submit(model);
  sim.advance(100us);
  const CallId fresh = sim.submit(model);
  FakeWorker& worker = sim.add_worker(model);
  worker.finish();
  worker.finish();
  CHECK(sim.order == Ids{fresh, late} && sim.code(late) == Code::ok);
}

TEST(queue_limit_counts_each_level_apart_and_not_the_running) {
  Simulation sim;
  auto model = sim.add_model(
      "m", x_to_y(),
      {.priority_levels = 2, .default_priority = 2, .policies = {{2, {.max_size = 1}}}});
  FakeWorker& worker = sim.add_worker(model);
  prove_quick(sim, model, worker);
  sim.order.clear();
  sim.submit(model);
  sim.submit(model);
  const CallId excess = sim.submit(model);
  Context urgent;
  urgent.priority = 1;
  sim.submit(model, Shape{1}, urgent);
  CHECK(sim.order == Ids{excess} && sim.code(excess) == Code::unavailable);
}

TEST(preserved_order_holds_a_result_until_earlier_ones_end) {
  for (const bool preserves : {false, true}) {
    Simulation sim;
    auto model = sim.add_model("m", x_to_y(), {.preserves_order = preserves});
    FakeWorker& one = sim.add_worker(model);
    FakeWorker& other = sim.add_worker(model);
    const Ids ids{sim.submit(model), sim.submit(model)};
    other.finish();
    one.finish();
    CHECK(sim.order == (preserves ? ids : Ids{ids[1], ids[0]}));
  }
}

TEST(lost_worker_fails_only_what_it_had_claimed) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y());
  FakeWorker& worker = sim.add_worker(model);
  prove_quick(sim, model, worker);
  const Ids ids{sim.submit(model), sim.submit(model), sim.submit(model)};
  worker.claim();
  worker.die();
  CHECK(sim.code(ids[0]) == Code::internal && !model->is_ready());
  worker.revive();
  CHECK(worker.batches() == Batches{{ids[1]}, {ids[2]}});
}

TEST(calls_fail_while_no_replacement_is_coming) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y());
  const CallId waiting = sim.submit(model);
  model->give_up("broken");
  const CallId later = sim.submit(model);
  CHECK(sim.code(waiting) == Code::unavailable && sim.code(later) == Code::unavailable);
  FakeWorker& worker = sim.add_worker(model);
  const CallId after_repair = sim.submit(model);
  CHECK(worker.batches() == Batches{{after_repair}});
}

TEST(cancelled_call_never_runs_and_its_batch_goes_on_without_it) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(2), {.batches = true});
  const Ids ids{sim.submit(model, {1, 1}), sim.submit(model, {1, 1})};
  FakeWorker& worker = sim.add_worker(model);
  sim.cancel(ids[0]);
  CHECK(worker.batches() == Batches{{ids[1]}});
  worker.finish();
  CHECK(sim.order == Ids{ids[1]} && sim.core.open_calls() == 0);
}

TEST(deadline_answers_at_once_but_a_running_call_stays_open) {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y());
  FakeWorker& worker = sim.add_worker(model);
  const CallId call = sim.submit(model, filled("X", {1}), {}, {}, sim.core.now() + 10us);
  worker.claim();
  sim.advance(10us);
  CHECK(sim.code(call) == Code::deadline_exceeded && sim.core.open_calls() == 1);
  worker.finish();
  CHECK(sim.core.open_calls() == 0);
}
