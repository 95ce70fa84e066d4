#include "ipc/cpu_handoff.h"

namespace pyruntime {
namespace {

// A wake-up on another core that takes longer than this would have been quicker with a handoff.
constexpr Duration slow_wake_up = std::chrono::microseconds(35);

}  // namespace

void CpuHandoff::pull_to_this_core(pid_t sleeper) {
  const int core = sched_getcpu();
  if (state_ != State::none || core < 0) return;
  if (!backoff_.must_pin()) {
    core_ = core;
    woken_ = std::chrono::steady_clock::now();
    state_ = State::on_trial;
    return;
  }
  if (sched_getaffinity(sleeper, sizeof original_, &original_) != 0 ||
      !CPU_ISSET(core, &original_) || CPU_COUNT(&original_) == 1) {
    return;
  }
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(core, &only);
  state_ = State::narrowing;
  state_ = sched_setaffinity(sleeper, sizeof only, &only) == 0 ? State::narrowed : State::none;
}

void CpuHandoff::recover() {
  const State state = state_;
  if (state == State::none) return;
  if (state == State::on_trial) {
    backoff_.on_trial(sched_getcpu() != core_ &&
                      std::chrono::steady_clock::now() - slow_wake_up > woken_);
  } else {
    sched_setaffinity(0, sizeof original_, &original_);
  }
  state_ = State::none;
}

}  // namespace pyruntime
