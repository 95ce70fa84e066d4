#include "frontend/grpc/keepalive.h"

#include "check.h"

using namespace pyruntime;
using namespace std::chrono_literals;

namespace {

using KeepaliveAction = Keepalive::Action;
constexpr Instant connected = Instant{} + 24h;

}  // namespace

TEST(silent_connection_is_pinged_and_then_closed_exactly_at_its_timeout) {
  Keepalive keepalive({.time = 10s, .timeout = 25s}, connected);
  CHECK(keepalive.next(connected + 10s, false) == KeepaliveAction::none);
  CHECK(keepalive.next_due() == connected + 20s);
  CHECK(keepalive.next(connected + 20s, true) == KeepaliveAction::ping);
  CHECK(keepalive.next(connected + 45s - 1ns, true) == KeepaliveAction::none);
  CHECK(keepalive.next(connected + 45s, true) == KeepaliveAction::close);
}

TEST(pings_stop_at_their_limit_until_data_is_sent) {
  Keepalive keepalive(
      {.time = 1s, .timeout = 1s, .permits_without_calls = true, .max_pings_without_data = 1},
      connected);
  CHECK(keepalive.next(connected + 1s, false) == KeepaliveAction::ping);
  keepalive.on_heard(connected + 1s);
  CHECK(keepalive.next(connected + 2s, false) == KeepaliveAction::none);
  keepalive.on_sent();
  CHECK(keepalive.next(connected + 3s, false) == KeepaliveAction::ping);
}

TEST(only_pings_that_come_too_soon_are_strikes_and_data_forgives_them) {
  Keepalive keepalive({.min_ping_interval = 10s, .max_ping_strikes = 1}, connected);
  for (const auto since : {0s, 10s, 20s, 21s}) {
    CHECK(keepalive.on_client_ping(connected + since, true));
  }
  keepalive.on_sent();
  CHECK(keepalive.on_client_ping(connected + 22s, true));
  CHECK(keepalive.on_client_ping(connected + 60s, false));
  CHECK(!keepalive.on_client_ping(connected + 120s, false));
}

TEST(old_connection_gets_notice_and_is_never_closed_without_a_grace) {
  Keepalive keepalive({.max_age = 60s}, connected);
  CHECK(keepalive.next(connected + 60s - 1ns, true) == KeepaliveAction::none);
  CHECK(keepalive.next(connected + 60s, true) == KeepaliveAction::give_notice);
  CHECK(keepalive.next(keepalive.next_due(), true) == KeepaliveAction::retire);
  CHECK(keepalive.next_due() == never);
}
