#include "frontend/read_fairness.h"

#include "check.h"

using namespace pyruntime;

TEST(bulk_readers_pause_when_the_round_is_used_up_and_resume_oldest_first) {
  using namespace std::chrono_literals;
  ReadFairness<int> fairness;
  const Instant start{};
  CHECK(fairness.may_keep_reading(0, start) && fairness.may_keep_reading(0, start + 4ms));
  for (int connection = 1; connection <= 6; ++connection) {
    CHECK(!fairness.may_keep_reading(connection, start + 4ms + 1ns));
  }

  CHECK(fairness.end_round(start + 5ms) == std::vector{1, 2, 3, 4});
  CHECK(!fairness.may_keep_reading(1, start + 5ms));  // others are still waiting
  CHECK(fairness.end_round(start + 6ms) == std::vector{5, 6, 1});
  CHECK(!fairness.is_in_round() && fairness.may_keep_reading(1, start + 1s));
}

TEST(bulk_readers_wait_while_connections_are_being_accepted_but_not_for_ever) {
  const auto rounds_until_resumed = [](int accepts) {
    ReadFairness<int> fairness;
    Instant now{};
    while (fairness.may_keep_reading(1, now)) now += std::chrono::milliseconds(5);
    for (int round = 1;; ++round) {
      if (round <= accepts) fairness.on_accept();
      if (!fairness.end_round(now).empty()) return round;
    }
  };
  CHECK(rounds_until_resumed(0) == 1);
  CHECK(rounds_until_resumed(10) == 11);
  CHECK(rounds_until_resumed(1000) == 65);
}
