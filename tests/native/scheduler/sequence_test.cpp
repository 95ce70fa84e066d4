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

TEST(a_direct_sequence_keeps_its_place_in_the_batch_and_the_lowest_free_one_is_reused) {
  Bench bench({.slots = 4});
  bench.open({1, 2, 3});
  const CallId third = bench.send(3);
  CHECK(bench.worker.batches() == Batches{{0, 0, third}});
  const CallId last = bench.send(2, ends);
  const CallId first = bench.send(1);
  bench.worker.finish();
  CHECK(bench.worker.batches() == Batches{{first, last}});
  bench.worker.finish();
  const CallId newcomer = bench.send(9, starts);
  CHECK(bench.worker.batches() == Batches{{0, newcomer}});
}

TEST(a_direct_batch_waits_for_its_share_of_the_slots_exactly_until_its_delay) {
  Bench bench({.slots = 4, .min_utilization = 0.5, .max_delay_us = 100});
  const CallId one = bench.send(1, starts);
  bench.sim.advance(99us);
  CHECK(bench.worker.is_idle());
  bench.sim.advance(1us);
  CHECK(bench.worker.batches() == Batches{{one}});
  bench.worker.finish();
  const Ids both{bench.send(1), bench.send(2, starts)};
  CHECK(bench.worker.batches() == Batches{both});
}

TEST(a_direct_request_of_another_shape_goes_next_however_busy_the_lower_slots_are) {
  Bench bench({.slots = 4});
  bench.open({1, 2});
  bench.send(1);
  const CallId wide = bench.send(2, goes_on, 1, 5);
  bench.send(1);
  bench.worker.finish();
  CHECK(bench.worker.batches() == Batches{{0, wide}});
}

TEST(an_oldest_batch_has_a_preferred_size_and_one_request_of_each_sequence) {
  Bench bench({.is_direct = false, .slots = 8, .max_delay_us = 100, .preferred_sizes = {2}});
  const Ids calls{bench.send(1, starts), bench.send(1), bench.send(1)};
  CHECK(bench.worker.is_idle());
  const CallId other = bench.send(2, starts);
  CHECK(bench.worker.batches() == Batches{{calls[0], other}});
  bench.worker.finish();
  CHECK(bench.worker.is_idle());
  bench.sim.advance(100us);
  CHECK(bench.worker.batches() == Batches{{calls[1]}});
}

TEST(a_quick_worker_is_offered_other_sequences_ahead_but_never_the_same_one) {
  Bench bench(with_state({.is_direct = false, .slots = 8}), 1);
  bench.send(1, starts);
  bench.worker.finish(10us);
  const Ids calls{bench.send(1), bench.send(1), bench.send(2, starts), bench.send(3, starts)};
  CHECK(bench.worker.batches() == Batches{{calls[0]}, {calls[2]}, {calls[3]}});
}

TEST(states_of_different_shapes_share_a_batch_only_if_the_backend_does_not_join_them) {
  for (const bool joins : {true, false}) {
    Bench bench(with_state({.is_direct = false, .slots = 8, .joins_states = joins}));
    bench.send(1, starts);
    bench.send(1);
    bench.send(2, starts);
    bench.worker.finish(1ms, {}, 3);
    CHECK(bench.worker.next_rows().size() == (joins ? 1 : 2));
  }
}

TEST(the_backlog_is_served_in_order_and_its_wait_is_not_idle_time) {
  Bench bench({.max_idle_us = 100});
  bench.open({1});
  const Ids waiting{bench.send(2, starts), bench.send(3, starts)};
  bench.sim.advance(99us);
  CHECK(bench.worker.is_idle() && bench.model->waiting() == 2);
  bench.sim.advance(1us);
  CHECK(bench.worker.batches() == Batches{{waiting[0]}});
  CHECK(bench.says(bench.send(1), "timed out"));
  bench.sim.advance(1s);
  bench.worker.finish();
  bench.sim.advance(99us);
  bench.send(2, ends);
  const CallId again = bench.send(2, starts);
  bench.worker.finish();
  CHECK(bench.worker.batches() == Batches{{waiting[1]}} && !bench.sim.responses.contains(again));
}

TEST(a_timeout_in_the_backlog_fails_the_whole_sequence) {
  Bench bench({});
  bench.open({1});
  const CallId first = bench.send(2, starts);
  Context hurried = in_sequence(std::uint64_t{2});
  hurried.timeout_us = 50;
  const CallId second = bench.sim.submit(bench.model, {1, 1}, hurried);
  bench.sim.advance(50us);
  CHECK(bench.sim.code(first) == Code::unavailable && bench.sim.code(second) == Code::unavailable);
  CHECK(bench.says(bench.send(2), "waited for a slot"));
}

TEST(a_cancel_ends_its_sequence_after_the_requests_before_it) {
  Bench bench(with_state({}));
  const Ids calls{bench.send(1, starts, 5), bench.send(1), bench.send(1), bench.send(1, ends),
                  bench.send(1, starts, 7)};
  bench.sim.cancel(calls[2]);
  CHECK(bench.sim.code(calls[3]) == Code::cancelled);
  for (int i = 0; i < 3; ++i) bench.worker.finish();
  CHECK(bench.sim.values[calls[1]] == std::vector{6} &&
        bench.sim.values[calls[4]] == std::vector{7});
}

TEST(a_cancelled_request_that_is_running_keeps_its_slot_until_the_worker_is_done) {
  Bench bench({});
  const CallId running = bench.send(1, starts);
  bench.worker.claim();
  const CallId next = bench.send(2, starts);
  bench.sim.cancel(running);
  CHECK(bench.worker.cancelled == Ids{running} && bench.worker.batches() == Batches{{running}});
  CHECK(bench.says(bench.send(1), "cancelled"));
  bench.worker.finish();
  CHECK(bench.worker.batches() == Batches{{next}});
}

TEST(a_dead_workers_sequences_end_but_for_those_that_had_not_begun) {
  Bench bench({.slots = 4});
  bench.open({1, 2});
  const CallId running = bench.send(1);
  bench.worker.claim();
  const CallId fresh = bench.send(3, starts);
  bench.worker.die();
  CHECK(bench.sim.code(running) == Code::internal && bench.says(running, "worker died"));
  CHECK(bench.says(bench.send(2), "worker died"));
  bench.worker.revive();
  CHECK(bench.worker.batches() == Batches{{fresh}});
}

TEST(after_a_start_that_failed_the_model_is_told_to_start_again) {
  Bench bench({});
  bench.send(1, starts);
  bench.send(1);
  bench.send(1);
  bench.worker.finish(1ms, {Code::internal, "no"});
  CHECK(bench.worker.next_rows()[0].is_start);
  bench.worker.finish();
  CHECK(!bench.worker.next_rows()[0].is_start);
}

TEST(a_replaced_version_has_its_open_sequences_until_they_start_again_or_it_is_unloaded) {
  Bench bench({.slots = 4});
  bench.open({1, 2});
  const auto newer = add_stateful(bench.sim, "m", x_to_y(4), {});
  ModelRegistry& registry = bench.sim.core.registry();
  const auto find = [&](std::uint64_t id, Flags flags) {
    return registry.find("m", latest_version, in_sequence(id, flags));
  };
  CHECK(find(1, goes_on) == bench.model && find(3, goes_on) == newer);
  CHECK(find(1, starts) == newer && find(1, goes_on) == newer && bench.model->backlog() == 1);
  registry.publish("m", {});
  CHECK(find(2, goes_on) == nullptr && bench.model->backlog() == 0);
}
