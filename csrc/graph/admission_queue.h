// Clients' calls that wait to begin a run, while those under way may fill the graph's allowance.
//
// A small request can grow large between two steps, and it is too late then to refuse it. So a
// graph remembers how much its runs have lately grown, and has only as many under way as would fit.
#pragma once

#include <algorithm>
#include <map>

#include "core/model.h"

namespace pyruntime {

class AdmissionQueue {
 public:
  // Until a run has ended, or this long after the first began, nothing is known of their growth.
  static constexpr std::size_t most_untried_runs = 64;
  static constexpr Duration trial = std::chrono::seconds(1);

  std::size_t size() const { return calls_.size(); }
  bool contains(CallId call) const { return calls_.contains(call); }
  void add(Call& call) { calls_.emplace(call.id, &call); }
  bool remove(CallId call) { return calls_.erase(call) != 0; }
  Call& take() { return *calls_.extract(calls_.begin()).mapped(); }

  // One run always may.
  bool lets_run(std::size_t room) const {
    if (!is_tried_ && running_ >= most_untried_runs) return false;
    return running_ == 0 || growth_ == 0 || running_ < room / growth_;
  }

  bool is_tried() const { return is_tried_; }
  void end_trial() { is_tried_ = true; }

  // `growth` is the most that a run has held beyond its request.
  void on_begin() { ++running_; }
  void on_growth(std::size_t growth) { growth_ = std::max(growth_, growth); }
  void on_answer(std::size_t growth, bool is_success) {
    --running_;
    if (!is_success) return;
    is_tried_ = true;
    growth_ = std::max(growth, growth_ - growth_ / 4);
  }

 private:
  std::map<CallId, Call*> calls_;
  std::size_t running_ = 0;
  std::size_t growth_ = 0;
  bool is_tried_ = false;
};

}  // namespace pyruntime
