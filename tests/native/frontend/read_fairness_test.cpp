#include "frontend/read_fairness.h"

#include "testing.h"

using namespace pyruntime;

TEST_CASE("bulk readers pause when the round is used up and resume oldest first") {
  using namespace std::chrono_literals;
  ReadFairness<int> fairness;
  const Instant start{};
  REQUIRE(fairness.may_keep_reading(0, start));
  REQUIRE(fairness.may_keep_reading(0, start + 4ms));
  for (int connection = 1; connection <= 6; ++connection) {
    REQUIRE(!fairness.may_keep_reading(connection, start + 4ms + 1ns));
  }

  REQUIRE(fairness.end_round(start + 5ms) == std::vector{1, 2, 3, 4});
  REQUIRE(!fairness.may_keep_reading(1, start + 5ms));  // others are still waiting
  REQUIRE(fairness.end_round(start + 6ms) == std::vector{5, 6, 1});
  REQUIRE(!fairness.is_in_round());
  REQUIRE(fairness.may_keep_reading(1, start + 1s));
}

TEST_CASE("bulk readers wait while connections are being accepted but not for ever") {
  const auto rounds_until_resumed = [](int accepts) {
    ReadFairness<int> fairness;
    Instant now{};
    while (fairness.may_keep_reading(1, now)) now += std::chrono::milliseconds(5);
    for (int round = 1;; ++round) {
      if (round <= accepts) fairness.on_accept();
      if (!fairness.end_round(now).empty()) return round;
    }
  };
  REQUIRE(rounds_until_resumed(0) == 1);
  REQUIRE(rounds_until_resumed(10) == 11);
  REQUIRE(rounds_until_resumed(1000) == 65);
}
