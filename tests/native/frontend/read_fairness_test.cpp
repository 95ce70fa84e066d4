#include "frontend/read_fairness.h"

#include <algorithm>

#include "testing.h"

using namespace pyruntime;

TEST_CASE("bulk connections pause when the round is used up and resume oldest first") {
  constexpr std::size_t quarter = bulk_slice_bytes(false) / 4;
  ReadFairness<int> fairness(false);
  REQUIRE(fairness.may_go_on(0, 4 * quarter - 1, {}));
  for (int connection = 1; connection <= 6; ++connection) {
    REQUIRE(!fairness.may_go_on(connection, quarter, {}));
  }

  REQUIRE(fairness.end_round({}) == std::vector{1, 2, 3, 4});
  REQUIRE(!fairness.may_go_on(1, 2 * quarter, {}));  // others are still waiting
  REQUIRE(!fairness.may_go_on(2, quarter, {}));
  REQUIRE(fairness.end_round({}) == std::vector{5, 6, 1});
  REQUIRE(fairness.end_round({}) == std::vector{2});
  REQUIRE(!fairness.is_in_round());
  REQUIRE(fairness.may_go_on(1, quarter, {}));
}

TEST_CASE("bulk connections wait while others are being accepted but not for ever") {
  const auto rounds_until_resumed = [](int accepts) {
    ReadFairness<int> fairness(true);
    REQUIRE(!fairness.may_go_on(1, bulk_slice_bytes(true), {}));
    for (int round = 1;; ++round) {
      if (round <= accepts) fairness.on_accept();
      if (!fairness.end_round({}).empty()) return round;
    }
  };
  REQUIRE(rounds_until_resumed(0) == 1);
  REQUIRE(rounds_until_resumed(10) == 11);
  REQUIRE(rounds_until_resumed(1000) == 65);
}

TEST_CASE("no bulk connection waits past the limit however many are ahead or being accepted") {
  for (const bool is_accepting : {false, true}) {
    constexpr std::size_t crowd = 1000;
    constexpr Duration round = std::chrono::milliseconds(5);
    ReadFairness<std::size_t> fairness(false);
    std::vector<Instant> last_turn(crowd);
    const auto take_turn = [&](std::size_t connection, Instant now) {
      last_turn[connection] = now;
      REQUIRE(!fairness.may_go_on(connection, bulk_slice_bytes(false), now));
    };
    for (std::size_t connection = 0; connection < crowd; ++connection) take_turn(connection, {});

    for (Instant now; now.time_since_epoch() < 4 * max_bulk_pause; now += round) {
      if (is_accepting) fairness.on_accept();
      for (const std::size_t connection : fairness.end_round(now)) take_turn(connection, now);
      REQUIRE(now - std::ranges::min(last_turn) < max_bulk_pause);
    }
  }
}
