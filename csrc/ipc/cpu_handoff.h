// Passes the waker's core to the thread that it wakes.
//
// The kernel wakes a thread on an idle core if there is one. That core must first come out of
// sleep, with cold caches, which costs several times more than the rest of a hop. When the waker is
// about to sleep itself, its own core is the better place. So it narrows the sleeper's affinity to
// that core, and the sleeper widens it again as the first thing it does.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

namespace pyruntime {

// Lives in shared memory, where all zeros is its initial state.
class Handoff {
 public:
  // By the waker, before it rings. A thread that may not run on this core is left alone.
  void pull(pid_t sleeper) {
    const int core = sched_getcpu();
    if (state_ != State::none || core < 0 ||
        sched_getaffinity(sleeper, sizeof usual_, &usual_) != 0 || !CPU_ISSET(core, &usual_) ||
        CPU_COUNT(&usual_) == 1) {
      return;
    }
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(core, &only);
    state_ = State::narrowing;
    state_ = sched_setaffinity(sleeper, sizeof only, &only) == 0 ? State::narrowed : State::none;
  }

  // By the sleeper, after each ring.
  void restore() {
    if (state_ == State::narrowed) recover();
  }

  // By the sleeper, once the waker is dead: it may have died halfway.
  void recover() {
    if (state_ == State::none) return;
    sched_setaffinity(0, sizeof usual_, &usual_);
    state_ = State::none;
  }

 private:
  enum class State : std::uint8_t { none, narrowing, narrowed };

  std::atomic<State> state_;
  cpu_set_t usual_;
};

}  // namespace pyruntime
