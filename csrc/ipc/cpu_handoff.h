// Makes a sleeping thread wake up on the CPU core of the thread that wakes it.
//
// The kernel normally wakes a thread on an idle core, which must first leave its sleep state. On
// some machines that costs several times more than the rest of a message between processes. When
// the waker is about to sleep itself, its own core is then the better place. So the waker narrows
// the sleeper's affinity to that core, and the sleeper restores it as soon as it runs.
//
// That takes three system calls, and the two then share one core's caches. Where idle cores wake
// quickly it is a loss. So wake-ups are timed, and are pinned only after others have been slow.
//
// The server and each worker share one CpuHandoff for each direction. The engine asks for a handoff
// when it waits for just one batch that should take under 500 µs.
#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "base/time.h"

namespace pyruntime {

// Decides which wake-ups are left to the kernel. Each of those that is slow doubles the number
// that are pinned before the next trial. All zeros is the initial state.
class PinningBackoff {
 public:
  static constexpr unsigned longest = 1023;

  // Asked once for each wake-up.
  bool must_pin() {
    if (pins_left_ == 0) return false;
    --pins_left_;
    return true;
  }
  void on_trial(bool was_slow) {
    length_ = was_slow ? std::min(2 * length_ + 1, longest) : length_ * 3 / 4;
    if (was_slow) pins_left_ = length_;
  }

 private:
  unsigned length_;
  unsigned pins_left_;
};

// It lives in shared memory, where all zeros is its initial state.
class CpuHandoff {
 public:
  // The waker calls this before it rings the doorbell. It does nothing if the sleeper may not run
  // on this core.
  void pull_to_this_core(pid_t sleeper);
  // The sleeper calls this each time that it wakes.
  void restore() {
    if (const State state = state_; state == State::narrowed || state == State::on_trial) recover();
  }
  // The sleeper calls this when the waker has died, perhaps in the middle of a handoff.
  void recover();

 private:
  // The other members belong to the waker while it is `none`, and otherwise to the sleeper.
  enum class State : std::uint8_t { none, on_trial, narrowing, narrowed };

  std::atomic<State> state_;
  int core_;  // the waker's
  Instant woken_;
  PinningBackoff backoff_;
  cpu_set_t original_;
};

}  // namespace pyruntime
