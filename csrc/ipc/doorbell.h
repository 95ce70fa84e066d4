// How one process wakes another, after it has written to their shared ring.
#pragma once

#include <sched.h>
#include <sys/eventfd.h>

#include <atomic>
#include <cstdint>

#include "pool/os_handles.h"

namespace pyruntime {

// An eventfd. Each worker sleeps on a doorbell of its own. The server has one for all workers,
// which its event loop polls.
class Doorbell {
 public:
  enum class Kind : std::uint8_t { slept_on, polled };

  explicit Doorbell(Kind kind)
      : event_(checked(eventfd(0, EFD_CLOEXEC | (kind == Kind::polled ? EFD_NONBLOCK : 0)),
                       "eventfd")) {}
  explicit Doorbell(Descriptor event) : event_(std::move(event)) {}

  int fd() const { return event_.get(); }
  const Descriptor& file() const { return event_; }

  void ring() const { eventfd_write(fd(), 1); }
  // Resets the doorbell, and returns whether it had rung. A `slept_on` doorbell first blocks until
  // it rings or a signal arrives.
  bool answer() const {
    eventfd_t rings = 0;
    return eventfd_read(fd(), &rings) == 0;
  }

 private:
  Descriptor event_;
};

// Makes a sleeping thread wake up on the CPU core of the thread that wakes it.
//
// The kernel normally wakes a thread on an idle core. That core must first leave its sleep state,
// with cold caches, which costs several times more than the rest of a message between processes.
// When the waker is about to sleep itself, its own core is the better place. So the waker narrows
// the sleeper's affinity to that core, and the sleeper restores it as soon as it runs.
//
// Each channel has one CpuHandoff for each direction. WorkerLink and ServerLink use them when one
// short batch is all that the server is waiting for. --cpu-handoff=false turns this off.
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
