// The state of one search for a deadlock. Models can call one another, so instances can end up
// waiting for each other in a cycle. A scheduler that suspects this creates a search, and passes it
// through the `is_stuck` methods of the calls, instances and graphs that wait. Something is "stuck"
// if it can never make progress.
#pragma once

#include <unordered_map>
#include <vector>

namespace pyruntime {

class DeadlockSearch {
 public:
  // With `counts_senders`, a stream's sender that is blocked by flow control counts as waiting for
  // whatever keeps its call paused.
  explicit DeadlockSearch(bool counts_senders = false) : counts_senders_(counts_senders) {}

  bool counts_senders() const { return counts_senders_; }

  // `look` says whether `waiter` is stuck, and may ask the same of others. One that is reached
  // again meanwhile waits for itself, and counts as stuck. If it then proves free, what was
  // concluded from that is forgotten. Being free is final, so the search takes polynomial time.
  bool is_stuck(const void* waiter, const auto& look) {
    if (const auto [known, is_new] = answers_.try_emplace(waiter, true); !is_new) {
      return known->second;
    }
    const std::size_t earlier = stuck_.size();
    stuck_.push_back(waiter);
    if (look()) return true;
    for (; stuck_.size() != earlier; stuck_.pop_back()) answers_.erase(stuck_.back());
    answers_[waiter] = false;
    return false;
  }

 private:
  bool counts_senders_;
  std::unordered_map<const void*, bool> answers_;
  std::vector<const void*> stuck_;  // in the order reached
};

}  // namespace pyruntime
