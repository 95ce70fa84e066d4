// Decides when the engine polls for an event instead of sleeping until it comes, which saves a
// wake-up. It polls only for what is about to come, and yields its core between two looks.
#pragma once

#include <algorithm>

#include "base/time.h"

namespace pyruntime {

class PollingPolicy {
 public:
  // The longest that the server polls for a request, after it has answered the last one.
  static constexpr Duration idle_window = std::chrono::microseconds(150);

  // False for a while after other processes have wanted the core.
  bool may_poll(Instant now) const { return now >= paused_until_; }
  // The engine polled from `left` until `now`. If that is long, another process had the core, and
  // a sleeper would have got it back sooner. Polling may lose 1% of the time that way before it
  // pauses. That allowance accumulates for a while, so one stall does not pause it.
  void on_polled(Instant left, Instant now) {
    if (now - left <= late_return) return;
    paused_until_ = std::max(paused_until_, now - max_saved_allowance) +
                    100 * std::min<Duration>(now - left, 10 * late_return);
  }

  // The server has no request left. This may be repeated.
  void on_idle(Instant now) { idle_since_ = std::min(idle_since_, now); }
  void on_request(Instant now) {
    if (idle_since_ == never) return;
    const bool was_soon = now - idle_since_ < idle_window;
    score_ = std::clamp(score_ + (was_soon ? 1 : -3), 0, 2 * needed_score);
    idle_since_ = never;
  }
  // True early in an idle spell, if about three in four of the recent ones were short.
  bool expects_request(Instant now) const {
    return score_ >= needed_score && idle_since_ != never && now - idle_since_ < idle_window &&
           may_poll(now);
  }

 private:
  static constexpr Duration late_return = std::chrono::milliseconds(1);
  static constexpr Duration max_saved_allowance = std::chrono::seconds(3);
  static constexpr int needed_score = 4;

  Instant paused_until_;
  Instant idle_since_ = never;
  int score_ = 0;
};

}  // namespace pyruntime
