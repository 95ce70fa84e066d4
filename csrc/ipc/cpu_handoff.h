// Makes a sleeping thread wake up on the CPU core of the thread that wakes it.
//
// The kernel normally wakes a thread on an idle core. That core must first leave its sleep state,
// with cold caches, which costs several times more than the rest of a message between processes.
// When the waker is about to sleep itself, its own core is the better place. So the waker narrows
// the sleeper's affinity to that core, and the sleeper restores it as soon as it runs.
//
// The server and each worker share one CpuHandoff for each direction. The engine asks for a handoff
// when it waits for just one batch that should take under 500 µs. --cpu-handoff=false turns it off.
#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>

namespace pyruntime {

// It lives in shared memory, where all zeros is its initial state.
class CpuHandoff {
 public:
  // The waker calls this before it rings the doorbell. It does nothing if the sleeper may not run
  // on this core.
  void pull_to_this_core(pid_t sleeper) {
    const int core = sched_getcpu();
    if (state_ != State::none || core < 0 ||
        sched_getaffinity(sleeper, sizeof original_, &original_) != 0 ||
        !CPU_ISSET(core, &original_) || CPU_COUNT(&original_) == 1) {
      return;
    }
    cpu_set_t only;
    CPU_ZERO(&only);
    CPU_SET(core, &only);
    state_ = State::narrowing;
    state_ = sched_setaffinity(sleeper, sizeof only, &only) == 0 ? State::narrowed : State::none;
  }

  // The sleeper calls this each time that it wakes.
  void restore() {
    if (state_ == State::narrowed) recover();
  }

  // The sleeper calls this when the waker has died, perhaps in the middle of a handoff.
  void recover() {
    if (state_ == State::none) return;
    sched_setaffinity(0, sizeof original_, &original_);
    state_ = State::none;
  }

 private:
  enum class State : std::uint8_t { none, narrowing, narrowed };

  std::atomic<State> state_;
  cpu_set_t original_;
};

}  // namespace pyruntime
