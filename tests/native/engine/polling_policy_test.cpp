// When the engine polls instead of sleeping.
#include "engine/polling_policy.h"

#include "testing.h"

using namespace pyruntime;
using namespace std::chrono_literals;

namespace {

struct Traffic {
  // Leaves the server idle for `gap`, and returns whether it began by polling.
  bool request_after(Duration gap) {
    policy.on_idle(now);
    const bool polls = policy.expects_request(now);
    policy.on_request(now += gap);
    return polls;
  }
  void send_closely() {
    for (int left = 20; left != 0; --left) request_after(50us);
  }

  PollingPolicy policy;
  Instant now{1h};
};

}  // namespace

TEST_CASE("server polls for requests only while most come close together") {
  Traffic traffic;
  for (int request = 0; request < 100; ++request) {
    REQUIRE(!traffic.request_after(request % 2 == 0 ? 50us : 1000us));
  }
  traffic.send_closely();
  REQUIRE(traffic.request_after(1ms));
  REQUIRE(traffic.request_after(1ms));
  REQUIRE(!traffic.request_after(1ms));
}

TEST_CASE("idle server stops polling, whatever else wakes it") {
  Traffic traffic;
  traffic.send_closely();
  REQUIRE(!traffic.policy.expects_request(traffic.now));  // one is being served
  const Instant end = traffic.now + PollingPolicy::idle_window;
  traffic.policy.on_idle(traffic.now);
  traffic.policy.on_idle(end - 1ns);
  REQUIRE(traffic.policy.expects_request(end - 1ns));
  REQUIRE(!traffic.policy.expects_request(end));
}

TEST_CASE("polling pauses while others keep taking the core, but not for one stall") {
  Traffic traffic;
  const auto lose_core = [&] {
    traffic.policy.on_polled(traffic.now, traffic.now + 4ms);
    traffic.now += 4ms;
  };
  lose_core();
  REQUIRE(traffic.policy.may_poll(traffic.now));

  for (int left = 10; left != 0; --left) lose_core();
  traffic.send_closely();
  REQUIRE(!traffic.policy.may_poll(traffic.now));
  REQUIRE(!traffic.request_after(2s));
  REQUIRE(traffic.request_after(50us));
}
