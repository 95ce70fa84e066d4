#include "frontend/read_fairness.h"

#include "testing.h"

using namespace pyruntime;

TEST_CASE("bulk connections pause when the round is used up and resume oldest first") {
  constexpr std::size_t quarter = bulk_slice_bytes(false) / 4;
  ReadFairness<int> fairness(false);
  REQUIRE(fairness.may_go_on(0, 4 * quarter - 1));
  for (int connection = 1; connection <= 6; ++connection) {
    REQUIRE(!fairness.may_go_on(connection, quarter));
  }

  REQUIRE(fairness.end_round() == std::vector{1, 2, 3, 4});
  REQUIRE(!fairness.may_go_on(1, 2 * quarter));  // others are still waiting
  REQUIRE(!fairness.may_go_on(2, quarter));
  REQUIRE(fairness.end_round() == std::vector{5, 6, 1});
  REQUIRE(fairness.end_round() == std::vector{2});
  REQUIRE(!fairness.is_in_round());
  REQUIRE(fairness.may_go_on(1, quarter));
}

TEST_CASE("bulk connections wait while others are being accepted but not for ever") {
  const auto rounds_until_resumed = [](int accepts) {
    ReadFairness<int> fairness(true);
    REQUIRE(!fairness.may_go_on(1, bulk_slice_bytes(true)));
    for (int round = 1;; ++round) {
      if (round <= accepts) fairness.on_accept();
      if (!fairness.end_round().empty()) return round;
    }
  };
  REQUIRE(rounds_until_resumed(0) == 1);
  REQUIRE(rounds_until_resumed(10) == 11);
  REQUIRE(rounds_until_resumed(1000) == 65);
}
