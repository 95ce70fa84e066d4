// Limits how many executions of one graph run at once, so that their intermediate tensors fit in
// the graph's memory quota. The GraphScheduler queues clients' calls here until they may start.
//
// A small request can grow large between two steps, and it is too late then to refuse it. So the
// queue estimates that growth from recent executions, and starts only as many as would fit.
#pragma once

#include "core/model.h"

namespace pyruntime {

class AdmissionQueue {
 public:
  // There is no estimate until an execution has succeeded, or `warmup` has passed.
  static constexpr std::size_t max_during_warmup = 64;
  static constexpr Duration warmup = std::chrono::seconds(1);

  std::size_t size() const { return calls_.size(); }
  bool contains(CallId call) const { return calls_.contains(call); }
  void add(Call& call) { calls_.emplace(call.id, &call); }
  bool remove(CallId call) { return calls_.erase(call) != 0; }
  Call& take() { return *calls_.extract(calls_.begin()).mapped(); }

  // Whether another execution fits in `capacity` bytes. If none is running, one always may start.
  bool may_start(std::size_t capacity) const {
    if (!has_estimate_ && running_ >= max_during_warmup) return false;
    return running_ == 0 || growth_ == 0 || running_ < capacity / growth_;
  }

  bool has_estimate() const { return has_estimate_; }
  void end_warmup() { has_estimate_ = true; }

  // `growth` is the most bytes that an execution has held beyond its request's.
  void on_begin() { ++running_; }
  void on_growth(std::size_t growth) { growth_ = std::max(growth_, growth); }
  void on_answer(std::size_t growth, bool is_success) {
    --running_;
    if (!is_success) return;
    has_estimate_ = true;
    growth_ = std::max(growth, growth_ - growth_ / 4);
  }

 private:
  std::map<CallId, Call*> calls_;
  std::size_t running_ = 0;
  std::size_t growth_ = 0;
  bool has_estimate_ = false;
};

}  // namespace pyruntime
