// When a wake-up is pinned to the waker's core, and that the pin never lasts.
#include "ipc/cpu_handoff.h"

#include <unistd.h>

#include <climits>
#include <thread>

#include "testing.h"

using namespace pyruntime;

namespace {

// How many of the wake-ups are pinned, if each `period`th of the others is slow.
unsigned count_pinned(PinningBackoff& backoff, unsigned wake_ups, unsigned period) {
  unsigned trials = 0;
  for (unsigned left = wake_ups; left != 0; --left) {
    if (!backoff.must_pin()) backoff.on_trial(++trials % period == 0);
  }
  return wake_ups - trials;
}

cpu_set_t own_cores() {
  cpu_set_t cores;
  sched_getaffinity(0, sizeof cores, &cores);
  return cores;
}

}  // namespace

TEST_CASE("wake-ups are pinned only for as long as unpinned ones are slow") {
  PinningBackoff backoff{};
  REQUIRE(count_pinned(backoff, 10'000, 20) < 1000);
  REQUIRE(count_pinned(backoff, 10'000, 1) > 9900);
  count_pinned(backoff, PinningBackoff::longest, UINT_MAX);
  REQUIRE(count_pinned(backoff, 10'000, UINT_MAX) == 0);
}

TEST_CASE("slow wake-up on another core gets the next one pinned, until the sleeper runs") {
  const cpu_set_t all = own_cores();
  if (CPU_COUNT(&all) == 1) return;
  const auto move_to_nth_core = [&](int nth) {
    int core = 0;
    while (!CPU_ISSET(core, &all) || nth-- != 0) ++core;
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(core, &only);
    sched_setaffinity(0, sizeof only, &only);
  };

  CpuHandoff handoff{};
  move_to_nth_core(0);
  handoff.pull_to_this_core(gettid());
  move_to_nth_core(1);
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
  handoff.restore();
  sched_setaffinity(0, sizeof all, &all);

  handoff.pull_to_this_core(gettid());
  const cpu_set_t pinned = own_cores();
  handoff.restore();
  const cpu_set_t restored = own_cores();
  REQUIRE(CPU_COUNT(&pinned) == 1);
  REQUIRE(CPU_EQUAL(&restored, &all));
}
