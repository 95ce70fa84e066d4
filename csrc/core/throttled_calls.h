// A model's calls that their throttles hold, set aside so that others' calls pass them.
#pragma once

#include <map>
#include <tuple>

#include "core/core.h"

namespace pyruntime {

class ThrottledCalls {
 public:
  ThrottledCalls(Core& core, Model& model) : core_(core), model_(model) {}

  static bool must_wait(const Call& call) {
    return call.request.throttle && call.request.throttle->holds(call.request.rank);
  }

  std::size_t size() const { return calls_.size(); }
  bool contains(const Call& call) const { return !calls_.empty() && calls_.contains(key(call)); }
  void add(Call& call) {
    calls_.emplace(key(call), &call);
    look_again_soon();
  }
  // Says whether the call was here.
  bool erase(const Call& call) { return !calls_.empty() && calls_.erase(key(call)) != 0; }

  // From the model's `dispatch`. Gives each call that need wait no longer to `take`, and the first
  // that each throttle still holds to `keep`.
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
    if (!calls_.empty()) look_again_soon();
  }
  void release(const auto& take) {
    release(take, [](const Call&) {});
  }

  // Answers are read outside the core, which hears nothing of it, so the model is woken to ask.
  void look_again_soon() {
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
