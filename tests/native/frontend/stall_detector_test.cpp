#include "frontend/stall_detector.h"

#include "check.h"

using namespace pyruntime;

namespace {

// A client that is checked at its wait's period, on a simulated clock.
struct WatchedClient {
  explicit WatchedClient(ClientWait waited_for) : wait(waited_for) { check_after({}, 0, true); }

  StallVerdict check_after(Duration elapsed, std::int64_t bytes, bool blocks_others) {
    return detector.check(now += elapsed, wait, moved += bytes, blocks_others);
  }
  // How many checks pass before it is dropped, or -1 if it never is.
  int checks_until(StallVerdict expected, std::int64_t bytes_per_check, bool blocks_others) {
    for (int count = 1; count <= 1000; ++count) {
      const StallVerdict verdict =
          check_after(StallDetector::check_period(wait), bytes_per_check, blocks_others);
      if (verdict == StallVerdict::keep) continue;
      CHECK(verdict == expected);
      return count;
    }
    return -1;
  }

  ClientWait wait;
  StallDetector detector;
  Instant now{};
  std::int64_t moved = 0;
};

constexpr std::int64_t enough_bytes = 16 << 10;

}  // namespace

TEST(slow_client_is_dropped_only_while_it_blocks_others) {
  for (const auto& [wait, checks] : {std::pair{ClientWait::send, 3}, {ClientWait::read, 1}}) {
    CHECK(WatchedClient(wait).checks_until(StallVerdict::stalled, enough_bytes, true) == -1);
    CHECK(WatchedClient(wait).checks_until(StallVerdict::stalled, enough_bytes - 1, true) ==
          checks);

    WatchedClient harmless(wait);
    CHECK(harmless.checks_until(StallVerdict::stalled, 1, false) == -1);
    CHECK(harmless.checks_until(StallVerdict::stalled, 1, true) == 1);
  }
}

TEST(sender_that_picks_up_speed_or_is_no_longer_awaited_starts_afresh) {
  using namespace std::chrono_literals;
  WatchedClient client(ClientWait::send);
  client.check_after(1s, 0, true);
  client.check_after(1s, 0, true);
  CHECK(client.check_after(1s, enough_bytes, true) == StallVerdict::keep);
  CHECK(client.checks_until(StallVerdict::stalled, 0, true) == 3);

  client.wait = ClientWait::none;
  CHECK(client.checks_until(StallVerdict::stalled, 0, true) == -1);
  client.wait = ClientWait::send;
  CHECK(client.checks_until(StallVerdict::stalled, 0, true) == 4);  // the first starts the clock
}

TEST(silent_sender_is_given_up_after_a_minute_but_a_silent_reader_is_not) {
  CHECK(WatchedClient(ClientWait::send).checks_until(StallVerdict::silent, 0, false) == 60);
  CHECK(WatchedClient(ClientWait::read).checks_until(StallVerdict::silent, 0, false) == -1);
}

TEST(reader_of_whole_messages_need_only_finish_one_in_each_period) {
  WatchedClient client(ClientWait::read_message);
  CHECK(client.checks_until(StallVerdict::stalled, 5, true) == -1);
  CHECK(client.checks_until(StallVerdict::stalled, 0, true) == 1);
  CHECK(client.detector.slow_seconds() == 3);
}

TEST(timer_that_fires_late_or_slightly_early_counts_as_one_period) {
  using namespace std::chrono_literals;
  WatchedClient client(ClientWait::send);
  CHECK(client.check_after(100s, 0, true) == StallVerdict::keep);
  CHECK(client.check_after(999ms, 0, true) == StallVerdict::keep);
  CHECK(client.check_after(999ms, 0, true) == StallVerdict::stalled);
}
