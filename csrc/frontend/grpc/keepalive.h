// Decides when a gRPC connection is pinged, retired for its age, or closed. GrpcSession reports
// what it sends and hears, calls `next` at `next_due`, and carries the action out.
//
// The rules are those of gRPC's proposals A8 (keepalive) and A9 (connection management).
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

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

  Keepalive(const KeepaliveOptions& options, Instant now)
      : options_(options),
        ping_at_(after(now, options.time)),
        notice_at_(after(now, options.max_age)),
        retire_at_(after(notice_at_, notice_period)),
        close_at_(after(retire_at_, options.max_age_grace)) {}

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
  bool on_client_ping(Instant now, bool has_calls) {
    const bool is_permitted = has_calls || options_.permits_without_calls;
    const Duration interval = is_permitted ? options_.min_ping_interval : idle_ping_interval;
    if (std::exchange(last_client_ping_, now) > now - interval) ++strikes_;
    return options_.max_ping_strikes == 0 || strikes_ <= options_.max_ping_strikes;
  }

  void ping_soon(Instant now) { ping_at_ = now; }

  // When to call `next`. Only `ping_soon` brings it forward.
  Instant next_due() const {
    return std::min({ping_at_, give_up_at_, notice_at_, retire_at_, close_at_});
  }

  Action next(Instant now, bool has_calls) {
    const auto has_come = [now](Instant& due) {
      return due <= now && std::exchange(due, never) != never;
    };
    if (has_come(give_up_at_) || has_come(close_at_)) return Action::close;
    if (has_come(notice_at_)) return Action::give_notice;
    if (has_come(retire_at_)) return Action::retire;
    if (now < ping_at_) return Action::none;
    ping_at_ = after(now, options_.time);
    const std::uint32_t most = options_.max_pings_without_data;
    if (give_up_at_ != never || !(has_calls || options_.permits_without_calls) ||
        (most != 0 && pings_without_data_ >= most)) {
      return Action::none;
    }
    ++pings_without_data_;
    give_up_at_ = after(now, options_.timeout);
    return Action::ping;
  }

 private:
  static constexpr Duration notice_period = std::chrono::seconds(1);
  static constexpr Duration idle_ping_interval = std::chrono::hours(2);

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
