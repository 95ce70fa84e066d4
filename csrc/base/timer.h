// Timers that need no clock. The core owns one `Timers`, and calls `fire_one` with the time that it
// has been given, so tests can simulate time. Code that wants a callback owns a `Timer`.
#pragma once

#include <functional>
#include <map>
#include <utility>

#include "base/time.h"

namespace pyruntime {

class Timer;

class Timers {
 public:
  Instant next_due() const { return pending_.empty() ? never : pending_.begin()->first; }
  // Runs the earliest timer that is due, and says whether there was one.
  bool fire_one(Instant now);

 private:
  friend class Timer;
  using Pending = std::multimap<Instant, Timer*>;
  Pending pending_;
};

// One pending callback. Destroying the timer cancels it. The callback may destroy its own timer.
class Timer {
 public:
  Timer() = default;
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer() { clear(); }

  void set(Timers& timers, Instant due, std::function<void()> callback) {
    clear();
    if (due == never) return;
    timers_ = &timers;
    position_ = timers.pending_.emplace(due, this);
    callback_ = std::move(callback);
  }
  void clear() {
    if (is_set()) std::exchange(timers_, nullptr)->pending_.erase(position_);
  }
  bool is_set() const { return timers_ != nullptr; }

 private:
  friend class Timers;
  Timers* timers_ = nullptr;
  Timers::Pending::iterator position_;
  std::function<void()> callback_;
};

inline bool Timers::fire_one(Instant now) {
  if (pending_.empty() || next_due() > now) return false;
  Timer& timer = *pending_.begin()->second;
  timer.clear();
  std::exchange(timer.callback_, nullptr)();
  return true;
}

}  // namespace pyruntime
