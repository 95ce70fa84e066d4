// The calls that wait for a model, in the order in which they will run.
#pragma once

#include <compare>
#include <map>

#include "core/model.h"

namespace pyruntime {

// A call keeps its place for life, so one that comes back from a worker loses no turn.
struct Place {
  std::uint64_t level = 0;
  bool is_delayed = false;
  std::uint64_t turn = 0;

  auto operator<=>(const Place&) const = default;
};

class Queue {
 public:
  void insert(Place place, Call& call) {
    invariant(calls_.emplace(place, &call).second);
    ++sizes_[place.level];
  }

  // Says whether the call was here.
  bool erase(Place place) {
    if (calls_.erase(place) == 0) return false;
    const auto size = sizes_.find(place.level);
    if (--size->second == 0) sizes_.erase(size);
    return true;
  }

  // The queue is not empty.
  Call& pop() {
    const auto [place, call] = *calls_.begin();
    erase(place);
    return *call;
  }

  bool contains(Place place) const { return calls_.contains(place); }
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
  std::map<Place, Call*> calls_;
  std::map<std::uint64_t, std::size_t> sizes_;
};

}  // namespace pyruntime
