// The sequence scheduler's list of idle sequences, longest idle first. It is intrusive because,
// with many sequences open, a separate node would cost each request one more cache miss.
#pragma once

#include <utility>

namespace pyruntime {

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

}  // namespace pyruntime
