// How many cores a run is offered, as other workers get busy and idle.
#include "ipc/core_demand.h"

#include <doctest/doctest.h>

using namespace pyruntime;

namespace {

constexpr Duration slow_run = CoreDemand::shortest_long_run;
constexpr Duration quick_run = slow_run - std::chrono::microseconds(1);

}  // namespace

TEST_CASE("the cores are divided among long runs, and short ones only stop the spinning") {
  CoreDemand demand;
  CoreDemand::Claim ours(demand), slow(demand), quick(demand);
  ours.set_busy(slow_run);
  CHECK(ours.report().share_of(8) == 8);
  CHECK_FALSE(ours.report().is_contended);

  quick.set_busy(quick_run);
  CHECK(ours.report().share_of(8) == 8);
  CHECK(ours.report().is_contended);

  slow.set_busy(slow_run);
  slow.set_busy(slow_run);  // a batch that is offered ahead
  CHECK(ours.report().share_of(8) == 4);
  CHECK(ours.report().share_of(1) == 1);

  slow.set_idle();
  CHECK(ours.report().share_of(8) == 8);
}

TEST_CASE("threads spin again only after a series of runs that had the server to themselves") {
  CoreDemand demand;
  CoreDemand::Claim ours(demand), other(demand);
  other.set_busy(slow_run);
  ours.set_busy(slow_run);
  other.set_idle();
  for (std::uint32_t run = 0; run < CoreDemand::lone_runs_after_contention; ++run) {
    CHECK(ours.report().is_contended);
    ours.set_idle();
    ours.set_busy(slow_run);
  }
  CHECK_FALSE(ours.report().is_contended);
}
