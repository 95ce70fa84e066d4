#include "frontend/grpc/keepalive.h"

#include "testing.h"

using namespace pyruntime;
using namespace std::chrono_literals;

namespace {

using KeepaliveAction = Keepalive::Action;
constexpr Instant connected = Instant{} + 24h;

}  // namespace

TEST_CASE("silent connection is pinged and then closed exactly at its timeout") {
  Keepalive keepalive({.time = 10s, .timeout = 25s}, connected);
  REQUIRE(keepalive.next(connected + 10s, false) == KeepaliveAction::none);
  REQUIRE(keepalive.next_due() == connected + 20s);
  REQUIRE(keepalive.next(connected + 20s, true) == KeepaliveAction::ping);
  REQUIRE(keepalive.next(connected + 45s - 1ns, true) == KeepaliveAction::none);
  REQUIRE(keepalive.next(connected + 45s, true) == KeepaliveAction::close);
}

TEST_CASE("pings stop at their limit until data is sent") {
  Keepalive keepalive(
      {.time = 1s, .timeout = 1s, .permits_without_calls = true, .max_pings_without_data = 1},
      connected);
  REQUIRE(keepalive.next(connected + 1s, false) == KeepaliveAction::ping);
  keepalive.on_heard(connected + 1s);
  REQUIRE(keepalive.next(connected + 2s, false) == KeepaliveAction::none);
  keepalive.on_sent();
  REQUIRE(keepalive.next(connected + 3s, false) == KeepaliveAction::ping);
}

TEST_CASE("only pings that come too soon are strikes and data forgives them") {
  Keepalive keepalive({.min_ping_interval = 10s, .max_ping_strikes = 1}, connected);
  for (const auto since : {0s, 10s, 20s, 21s}) {
    REQUIRE(keepalive.on_client_ping(connected + since, true));
  }
  keepalive.on_sent();
  REQUIRE(keepalive.on_client_ping(connected + 22s, true));
  REQUIRE(keepalive.on_client_ping(connected + 60s, false));
  REQUIRE(!keepalive.on_client_ping(connected + 120s, false));
}

TEST_CASE("old connection gets notice and is never closed without a grace") {
  Keepalive keepalive({.max_age = 60s}, connected);
  REQUIRE(keepalive.next(connected + 60s - 1ns, true) == KeepaliveAction::none);
  REQUIRE(keepalive.next(connected + 60s, true) == KeepaliveAction::give_notice);
  REQUIRE(keepalive.next(keepalive.next_due(), true) == KeepaliveAction::retire);
  REQUIRE(keepalive.next_due() == never);
}
