// The sequence scheduler's data structures: an instance's slots, the list of idle sequences, and
// the reasons why sequences were ended.
#pragma once

#include <list>
#include <queue>
#include <unordered_map>

#include "core/request.h"

namespace pyruntime {

// Allocates one instance's slots to sequences. The lowest free slot is given out first, so that
// batches need few fillers.
class Slots {
 public:
  explicit Slots(std::uint32_t count) : count_(count) {}

  std::size_t taken() const { return used_ - freed_.size(); }
  bool has_free() const { return taken() < count_; }

  std::uint32_t take() {
    invariant(has_free());
    if (freed_.empty()) return used_++;
    const std::uint32_t slot = freed_.top();
    freed_.pop();
    return slot;
  }

  void free(std::uint32_t slot) {
    invariant(slot < used_ && taken() != 0);
    freed_.push(slot);
  }

 private:
  std::uint32_t count_;
  std::uint32_t used_ = 0;  // those from here on have never been taken
  std::priority_queue<std::uint32_t, std::vector<std::uint32_t>, std::greater<>> freed_;
};

// The idle sequences, longest idle first. It is intrusive because, with many sequences open, a
// separate node would cost each request one more cache miss.
template <typename Item>
class IdleList {
 public:
  // `Item` has one of these, named `idle_links`.
  struct Links {
    Item* before = nullptr;
    Item* after = nullptr;
  };

  bool empty() const { return first_ == nullptr; }
  Item* front() const { return first_; }

  void push_back(Item& item) {
    item.idle_links = {last_, nullptr};
    (last_ == nullptr ? first_ : last_->idle_links.after) = &item;
    last_ = &item;
  }

  void erase(Item& item) {
    const auto [before, after] = std::exchange(item.idle_links, {});
    (before == nullptr ? first_ : before->idle_links.after) = after;
    (after == nullptr ? last_ : after->idle_links.before) = before;
  }

 private:
  Item* first_ = nullptr;
  Item* last_ = nullptr;
};

// Remembers why sequences ended without an END, to give the reason when their next request is
// refused. It keeps the latest, by a hash of the id. A collision can only change a message.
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
