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

TEST_CASE("default scheduler runs one request at a time in order") {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(8));
  const CallId first = sim.submit(model, {1, 4});
  const CallId second = sim.submit(model, {1, 4});
  FakeWorker& worker = sim.add_worker(model);
  REQUIRE(worker.batches() == Batches{{first}});
  worker.finish();
  REQUIRE(worker.batches() == Batches{{second}});
}

TEST_CASE("partial batch leaves exactly at its delay") {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(8), {.has_dynamic_batching = true, .max_delay_us = 100});
  FakeWorker& worker = sim.add_worker(model);
  const CallId first = sim.submit(model, {3, 4});
  sim.advance(99us);
  const CallId second = sim.submit(model, {1, 4});
  REQUIRE(worker.is_idle());
  sim.advance(1us);
  REQUIRE(worker.batches() == Batches{{first, second}});
}

TEST_CASE("preferred size leaves without waiting") {
  Simulation sim;
  auto model = sim.add_model(
      "m", x_to_y(8),
      {.has_dynamic_batching = true, .preferred_sizes = {2, 6}, .max_delay_us = UINT64_MAX});
  FakeWorker& worker = sim.add_worker(model);
  const Ids pair{sim.submit(model, {1, 4}), sim.submit(model, {1, 4})};
  REQUIRE(worker.batches() == Batches{pair});

  Ids waiting;
  for (int i = 0; i < 7; ++i) waiting.push_back(sim.submit(model, {1, 4}));
  worker.finish();
  REQUIRE(worker.batches() == Batches{Ids(waiting.begin(), waiting.begin() + 6)});
  worker.finish();
  REQUIRE(worker.is_idle());
  REQUIRE(model->waiting() == 1);
}

TEST_CASE("batch ends at the maximum or at another shape") {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(4), {.has_dynamic_batching = true, .max_delay_us = 100});
  const Ids ids{sim.submit(model, {3, 4}), sim.submit(model, {2, 4}), sim.submit(model, {1, 4}),
                sim.submit(model, {1, 5})};
  FakeWorker& worker = sim.add_worker(model);
  REQUIRE(worker.batches() == Batches{{ids[0]}});
  worker.finish();
  REQUIRE(worker.batches() == Batches{{ids[1], ids[2]}});
}

TEST_CASE("ragged inputs share a batch") {
  Simulation sim;
  Signature signature = x_to_y(4);
  signature.inputs[0].is_ragged = true;
  auto model = sim.add_model("m", signature, {.has_dynamic_batching = true});
  const Ids ids{sim.submit(model, {1, 4}), sim.submit(model, {1, 5})};
  REQUIRE(sim.add_worker(model).batches() == Batches{ids});
}

TEST_CASE("quick worker gets batches ahead and a slow one does not") {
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
  REQUIRE(hare.batches().size() == 20);
  REQUIRE(tortoise.batches().size() == 1);
}

TEST_CASE("batch that could grow is not offered ahead") {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(2), {.has_dynamic_batching = true});
  FakeWorker& worker = sim.add_worker(model);
  prove_quick(sim, model, worker, {1, 1});
  const CallId running = sim.submit(model, {1, 1});
  const CallId second = sim.submit(model, {1, 1});
  REQUIRE(worker.batches() == Batches{{running}});
  const CallId third = sim.submit(model, {1, 1});
  REQUIRE(worker.batches() == Batches{{running}, {second, third}});
}

TEST_CASE("urgent call overtakes batches offered ahead") {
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
  REQUIRE(worker.batches() == Batches{{running}, {urgent}, {beyond}, {low}});
}

TEST_CASE("idle instance takes batches that wait behind another") {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y());
  FakeWorker& stuck = sim.add_worker(model);
  prove_quick(sim, model, stuck);
  const Ids ids{sim.submit(model), sim.submit(model)};
  stuck.claim();
  FakeWorker& sibling = sim.add_worker(model);
  REQUIRE(stuck.batches() == Batches{{ids[0]}});
  REQUIRE(sibling.batches() == Batches{{ids[1]}});
}

TEST_CASE("timeout refuses a waiting call even if offered and spares a running one") {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(), {.default_policy = {.timeout_us = 100}});
  FakeWorker& worker = sim.add_worker(model);
  prove_quick(sim, model, worker);
  const Ids ids{sim.submit(model), sim.submit(model)};
  worker.claim();
  sim.advance(99us);
  REQUIRE(worker.batches().size() == 2);
  sim.advance(1us);
  REQUIRE(sim.code(ids[1]) == Code::unavailable);
  worker.finish();
  REQUIRE(sim.code(ids[0]) == Code::ok);
}

TEST_CASE("request can only shorten a timeout and only where allowed") {
  const auto lasts_past_50us = [](QueuePolicy policy, std::uint64_t asked) {
    Simulation sim;
    Context context;
    context.timeout_us = asked;
    sim.submit(sim.add_model("m", x_to_y(), {.default_policy = policy}), Shape{1}, context);
    sim.advance(50us);
    return sim.responses.empty();
  };
  REQUIRE(!lasts_past_50us({.timeout_us = 100, .allows_override = true}, 10));
  REQUIRE(!lasts_past_50us({.timeout_us = 10, .allows_override = true}, 100));
  REQUIRE(lasts_past_50us({.timeout_us = 100, .allows_override = false}, 10));
  REQUIRE(lasts_past_50us({.timeout_us = 0, .allows_override = true}, 10));
}

TEST_CASE("delay policy moves a late call behind the others") {
  Simulation sim;
  auto model =
      sim.add_model("m", x_to_y(), {.default_policy = {.delays = true, .timeout_us = 100}});
  const CallId late = sim.submit(model);
  sim.advance(100us);
  const CallId fresh = sim.submit(model);
  FakeWorker& worker = sim.add_worker(model);
  worker.finish();
  worker.finish();
  REQUIRE(sim.order == Ids{fresh, late});
  REQUIRE(sim.code(late) == Code::ok);
}

TEST_CASE("queue limit counts each level apart and not the running") {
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
  REQUIRE(sim.order == Ids{excess});
  REQUIRE(sim.code(excess) == Code::unavailable);
}

TEST_CASE("preserved order holds a result until earlier ones end") {
  for (const bool preserves : {false, true}) {
    Simulation sim;
    auto model = sim.add_model("m", x_to_y(), {.preserves_order = preserves});
    FakeWorker& one = sim.add_worker(model);
    FakeWorker& other = sim.add_worker(model);
    const Ids ids{sim.submit(model), sim.submit(model)};
    other.finish();
    one.finish();
    REQUIRE(sim.order == (preserves ? ids : Ids{ids[1], ids[0]}));
  }
}

TEST_CASE("lost worker fails only what it had claimed") {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y());
  FakeWorker& worker = sim.add_worker(model);
  prove_quick(sim, model, worker);
  const Ids ids{sim.submit(model), sim.submit(model), sim.submit(model)};
  worker.claim();
  worker.die();
  REQUIRE(sim.code(ids[0]) == Code::internal);
  REQUIRE(!model->is_ready());
  worker.revive();
  REQUIRE(worker.batches() == Batches{{ids[1]}, {ids[2]}});
}

TEST_CASE("calls fail while no replacement is coming") {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y());
  const CallId waiting = sim.submit(model);
  model->give_up("broken");
  const CallId later = sim.submit(model);
  REQUIRE(sim.code(waiting) == Code::unavailable);
  REQUIRE(sim.code(later) == Code::unavailable);
  FakeWorker& worker = sim.add_worker(model);
  const CallId after_repair = sim.submit(model);
  REQUIRE(worker.batches() == Batches{{after_repair}});
}

TEST_CASE("cancelled call never runs and its batch goes on without it") {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y(2), {.has_dynamic_batching = true});
  const Ids ids{sim.submit(model, {1, 1}), sim.submit(model, {1, 1})};
  FakeWorker& worker = sim.add_worker(model);
  sim.cancel(ids[0]);
  REQUIRE(worker.batches() == Batches{{ids[1]}});
  worker.finish();
  REQUIRE(sim.order == Ids{ids[1]});
  REQUIRE(sim.core.open_calls() == 0);
}

TEST_CASE("deadline answers at once but a running call stays open") {
  Simulation sim;
  auto model = sim.add_model("m", x_to_y());
  FakeWorker& worker = sim.add_worker(model);
  const CallId call = sim.submit(model, filled("X", {1}), {}, {}, sim.core.now() + 10us);
  worker.claim();
  sim.advance(10us);
  REQUIRE(sim.code(call) == Code::deadline_exceeded);
  REQUIRE(sim.core.open_calls() == 1);
  worker.finish();
  REQUIRE(sim.core.open_calls() == 0);
}
