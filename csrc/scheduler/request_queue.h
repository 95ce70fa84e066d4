// The priority queue in which calls wait for a model. Both schedulers use it.
#pragma once

#include <compare>

#include "core/model.h"

namespace pyruntime {

// The sort key. A call keeps its own, so one recalled from a worker goes back to where it was.
struct QueuePosition {
  std::uint64_t level = 0;
  bool is_delayed = false;
  std::uint64_t order = 0;

  auto operator<=>(const QueuePosition&) const = default;
};

class RequestQueue {
 public:
  void insert(QueuePosition position, Call& call) {
    invariant(calls_.emplace(position, &call).second);
    ++sizes_[position.level];
  }

  // Says whether the call was here.
  bool erase(QueuePosition position) {
    if (calls_.erase(position) == 0) return false;
    const auto size = sizes_.find(position.level);
    if (--size->second == 0) sizes_.erase(size);
    return true;
  }

  // The queue is not empty.
  Call& pop() {
    const auto [position, call] = *calls_.begin();
    erase(position);
    return *call;
  }

  bool contains(QueuePosition position) const { return calls_.contains(position); }
  bool empty() const { return calls_.empty(); }
  std::size_t size() const { return calls_.size(); }
  std::size_t size_at(std::uint64_t level) const {
    const auto size = sizes_.find(level);
    return size == sizes_.end() ? 0 : size->second;
  }

  // The level is not empty.
  const Call& last_at(std::uint64_t level) const {
    return *std::prev(calls_.upper_bound({level, true, UINT64_MAX}))->second;
  }

  auto begin() const { return calls_.begin(); }
  auto end() const { return calls_.end(); }

 private:
  std::map<QueuePosition, Call*> calls_;
  std::map<std::uint64_t, std::size_t> sizes_;
};

}  // namespace pyruntime
