// Decides when a gRPC connection is pinged, retired for its age, or closed. GrpcSession reports
// what it sends and hears, calls `next` at `next_due`, and carries the action out.
//
// The rules are those of gRPC's proposals A8 (keepalive) and A9 (connection management).
#pragma once

#include <cstdint>

#include "base/time.h"

namespace pyruntime {

struct KeepaliveOptions {
  Duration time = Duration::max();           // of silence, before a ping
  Duration timeout = Duration::max();        // of further silence, before the connection is closed
  bool permits_without_calls = false;        // our pings, and the client's
  std::uint32_t max_pings_without_data = 0;  // of ours; zero is any number
  Duration min_ping_interval{};              // a client's ping that comes sooner is a strike
  std::uint32_t max_ping_strikes = 0;        // zero is any number
  Duration max_age = Duration::max();
  Duration max_age_grace = Duration::max();  // for the calls that are open by then
};

class Keepalive {
 public:
  enum class Action : std::uint8_t {
    none,
    ping,
    give_notice,  // ask the client to begin no more calls
    retire,       // take no more: those that were on their way have had time to arrive
    close,
  };

  Keepalive(const KeepaliveOptions& options, Instant now);

  // Any sign of life counts as the answer to a ping, which may be queued behind much data.
  void on_heard(Instant now) {
    ping_at_ = after(now, options_.time);
    give_up_at_ = never;
  }
  // Headers or data of a call.
  void on_sent() {
    pings_without_data_ = strikes_ = 0;
    last_client_ping_ = Instant::min();
  }
  // Returns false if the client has pinged too often.
  bool on_client_ping(Instant now, bool has_calls);
  void ping_soon(Instant now) { ping_at_ = now; }

  // When to call `next`. Only `ping_soon` brings it forward.
  Instant next_due() const;
  Action next(Instant now, bool has_calls);

 private:
  KeepaliveOptions options_;
  Instant ping_at_;
  Instant give_up_at_ = never;
  Instant notice_at_;
  Instant retire_at_;
  Instant close_at_;
  Instant last_client_ping_ = Instant::min();
  std::uint32_t pings_without_data_ = 0;
  std::uint32_t strikes_ = 0;
};

}  // namespace pyruntime
