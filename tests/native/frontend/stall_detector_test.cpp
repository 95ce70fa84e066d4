#include "frontend/stall_detector.h"

#include "testing.h"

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
      REQUIRE(verdict == expected);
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

TEST_CASE("slow client is dropped only while it blocks others") {
  for (const auto& [wait, checks] : {std::pair{ClientWait::send, 3}, {ClientWait::read, 1}}) {
    REQUIRE(WatchedClient(wait).checks_until(StallVerdict::stalled, enough_bytes, true) == -1);
    REQUIRE(WatchedClient(wait).checks_until(StallVerdict::stalled, enough_bytes - 1, true) ==
            checks);

    WatchedClient harmless(wait);
    REQUIRE(harmless.checks_until(StallVerdict::stalled, 1, false) == -1);
    REQUIRE(harmless.checks_until(StallVerdict::stalled, 1, true) == 1);
  }
}

TEST_CASE("sender that picks up speed or is no longer awaited starts afresh") {
  using namespace std::chrono_literals;
  WatchedClient client(ClientWait::send);
  client.check_after(1s, 0, true);
  client.check_after(1s, 0, true);
  REQUIRE(client.check_after(1s, enough_bytes, true) == StallVerdict::keep);
  REQUIRE(client.checks_until(StallVerdict::stalled, 0, true) == 3);

  client.wait = ClientWait::none;
  REQUIRE(client.checks_until(StallVerdict::stalled, 0, true) == -1);
  client.wait = ClientWait::send;
  REQUIRE(client.checks_until(StallVerdict::stalled, 0, true) == 4);  // the first starts the clock
}

TEST_CASE("silent sender is given up after a minute but a silent reader is not") {
  REQUIRE(WatchedClient(ClientWait::send).checks_until(StallVerdict::silent, 0, false) == 60);
  REQUIRE(WatchedClient(ClientWait::read).checks_until(StallVerdict::silent, 0, false) == -1);
}

TEST_CASE("reader of whole messages need only finish one in each period") {
  WatchedClient client(ClientWait::read_message);
  REQUIRE(client.checks_until(StallVerdict::stalled, 5, true) == -1);
  REQUIRE(client.checks_until(StallVerdict::stalled, 0, true) == 1);
  REQUIRE(client.detector.slow_seconds() == 3);
}

TEST_CASE("timer that fires late or slightly early counts as one period") {
  using namespace std::chrono_literals;
  WatchedClient client(ClientWait::send);
  REQUIRE(client.check_after(100s, 0, true) == StallVerdict::keep);
  REQUIRE(client.check_after(999ms, 0, true) == StallVerdict::keep);
  REQUIRE(client.check_after(999ms, 0, true) == StallVerdict::stalled);
}
