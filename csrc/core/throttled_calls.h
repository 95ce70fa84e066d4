// The calls of one model that a Throttle delays. The model's scheduler moves them here from its
// queue, so that other clients' calls can pass them, and takes them back with `release`.
#pragma once

#include <tuple>

#include "core/core.h"

namespace pyruntime {

class ThrottledCalls {
 public:
  ThrottledCalls(Core& core, Model& model) : core_(core), model_(model) {}

  static bool must_wait(const Call& call) {
    return call.request.throttle && call.request.throttle->delays(call.request.rank);
  }

  std::size_t size() const { return calls_.size(); }
  bool contains(const Call& call) const { return !calls_.empty() && calls_.contains(key(call)); }
  void add(Call& call) {
    calls_.emplace(key(call), &call);
    recheck_soon();
  }
  // Returns whether the call was here.
  bool erase(const Call& call) { return !calls_.empty() && calls_.erase(key(call)) != 0; }

  // Called from the model's `dispatch`. Removes each call that may now run and gives it to `take`.
  // Gives `keep` the first call that each throttle still delays.
  void release(const auto& take, const auto& keep) {
    for (auto next = calls_.begin(); next != calls_.end();) {
      Call& call = *next->second;
      if (must_wait(call)) {
        keep(call);
        next = calls_.upper_bound({call.request.throttle.get(), UINT64_MAX, UINT64_MAX});
      } else {
        next = calls_.erase(next);
        take(call);
      }
    }
    if (!calls_.empty()) recheck_soon();
  }
  void release(const auto& take) {
    release(take, [](const Call&) {});
  }

  // The core is not told when a client reads, so the model is woken to ask the throttles again.
  void recheck_soon() {
    if (timer_.is_set()) return;
    timer_.set(core_.timers(), core_.now() + std::chrono::milliseconds(5),
               [this] { core_.wake(model_); });
  }

 private:
  using Key = std::tuple<const Throttle*, std::uint64_t, CallId>;

  static Key key(const Call& call) {
    return {call.request.throttle.get(), call.request.rank, call.id};
  }

  Core& core_;
  Model& model_;
  std::map<Key, Call*> calls_;
  Timer timer_;
};

}  // namespace pyruntime
