#include "core/completion_tracker.h"

#include <algorithm>
#include <utility>

namespace pyruntime {

bool CompletionTracker::is_working() const {
  return working_executions_ != 0 ||
         std::ranges::any_of(
             leaders_, [](const CompletionTracker* one) { return one->working_executions_ != 0; });
}

bool CompletionTracker::is_awaited() const {
  const auto waits = [](const CompletionTracker& one) {
    return one.is_open_ && !one.is_incomplete_;
  };
  return waits(*this) || std::ranges::any_of(followers_, [&](auto& one) { return waits(*one); });
}

void CompletionTracker::follow(CompletionTracker& leader) {
  if (&leader == this || leader.executions_ == 0) return;
  const auto add = [&](CompletionTracker& one) {
    if (&one == &leader || std::ranges::count(one.leaders_, &leader) != 0) return;
    one.leaders_.push_back(&leader);
    leader.followers_.push_back(one.shared_from_this());
  };
  add(*this);
  for (const auto& follower : followers_) add(*follower);
}

void CompletionTracker::mark_incomplete() {
  is_incomplete_ = true;
  for (const auto& follower : followers_) follower->is_incomplete_ = true;
  notify_all();
}

void CompletionTracker::notify_all() {
  on_change();
  for (const auto& follower : followers_) follower->on_change();
}

CompletionTracker::Work::~Work() {
  if (!is_finished_) tracker_->mark_incomplete();
  update(false, 0);
  if (--tracker_->executions_ != 0) return;
  for (const auto& follower : tracker_->followers_) std::erase(follower->leaders_, tracker_.get());
  tracker_->notify_all();
  tracker_->followers_.clear();
}

void CompletionTracker::Work::update(bool is_working, std::size_t bytes) {
  tracker_->bytes_ += bytes - std::exchange(bytes_, bytes);  // it wraps to subtract
  if (std::exchange(is_working_, is_working) == is_working) return;
  if (is_working) {
    ++tracker_->working_executions_;
  } else if (--tracker_->working_executions_ == 0) {
    tracker_->notify_all();
  }
}

}  // namespace pyruntime
