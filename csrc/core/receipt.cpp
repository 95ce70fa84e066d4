#include "core/receipt.h"

#include <algorithm>
#include <utility>

namespace pyruntime {

bool Receipt::is_working() const {
  return working_runs_ != 0 ||
         std::ranges::any_of(leaders_, [](const Receipt* one) { return one->working_runs_ != 0; });
}

bool Receipt::is_awaited() const {
  const auto waits = [](const Receipt& one) { return one.is_open_ && !one.is_undone_; };
  return waits(*this) || std::ranges::any_of(followers_, [&](auto& one) { return waits(*one); });
}

void Receipt::follow(Receipt& leader) {
  if (&leader == this || leader.runs_ == 0) return;
  const auto add = [&](Receipt& one) {
    if (&one == &leader || std::ranges::count(one.leaders_, &leader) != 0) return;
    one.leaders_.push_back(&leader);
    leader.followers_.push_back(one.shared_from_this());
  };
  add(*this);
  for (const auto& follower : followers_) add(*follower);
}

void Receipt::leave_undone() {
  is_undone_ = true;
  for (const auto& follower : followers_) follower->is_undone_ = true;
  tell_all();
}

void Receipt::tell_all() {
  on_change();
  for (const auto& follower : followers_) follower->on_change();
}

Receipt::Work::~Work() {
  if (!is_finished_) receipt_->leave_undone();
  update(false, 0);
  if (--receipt_->runs_ != 0) return;
  for (const auto& follower : receipt_->followers_) std::erase(follower->leaders_, receipt_.get());
  receipt_->tell_all();
  receipt_->followers_.clear();
}

void Receipt::Work::update(bool is_working, std::size_t bytes) {
  receipt_->bytes_ += bytes - std::exchange(bytes_, bytes);  // it wraps to subtract
  if (std::exchange(is_working_, is_working) == is_working) return;
  if (is_working) {
    ++receipt_->working_runs_;
  } else if (--receipt_->working_runs_ == 0) {
    receipt_->tell_all();
  }
}

}  // namespace pyruntime
