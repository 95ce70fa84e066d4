// Remembers why sequences ended without an END, so that the sequence scheduler can give the reason
// when it refuses their next request.
#pragma once

#include <list>
#include <string>
#include <unordered_map>

#include "core/request.h"

namespace pyruntime {

// It keeps the latest reasons, by a hash of the id. A collision can only change a message.
class TerminationReasons {
 public:
  static constexpr std::size_t capacity = 65'536;

  // `why` follows "the sequence has ended, because".
  void record(const SequenceId& id, std::string why) {
    forget(id);
    if (order_.size() == capacity) {
      index_.erase(order_.front().first);
      order_.pop_front();
    }
    index_[key(id)] = order_.emplace(order_.end(), key(id), std::move(why));
  }

  void forget(const SequenceId& id) {
    if (const auto entry = index_.extract(key(id))) order_.erase(entry.mapped());
  }

  // Null if nothing is known.
  const std::string* find(const SequenceId& id) const {
    const auto entry = index_.find(key(id));
    return entry == index_.end() ? nullptr : &entry->second->second;
  }

 private:
  using Order = std::list<std::pair<std::size_t, std::string>>;

  static std::size_t key(const SequenceId& id) { return std::hash<SequenceId>()(id); }

  Order order_;
  std::unordered_map<std::size_t, Order::iterator> index_;
};

}  // namespace pyruntime
