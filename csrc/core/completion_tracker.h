// Tells a request's source when all the work that the request caused has been done, including steps
// that run after the response. A message consumer uses it to know when to commit a message.
//
// The source puts a tracker in the request's Context. Each pipeline execution for the request holds
// a `Work`. When the request's data is merged with another's, in a batch or a join, its tracker
// follows the other's, and stays busy until that one's executions have ended too.
//
// A tracked request's calls are retried (core/retries.h). Its source limits how many it has open,
// so a full backlog does not refuse it.
#pragma once

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace pyruntime {

class CompletionTracker : public std::enable_shared_from_this<CompletionTracker> {
 public:
  class Work;

  // `subject` is what the log calls such requests, in the plural.
  explicit CompletionTracker(std::string subject) : subject_(std::move(subject)) {}
  CompletionTracker(const CompletionTracker&) = delete;
  CompletionTracker& operator=(const CompletionTracker&) = delete;
  virtual ~CompletionTracker() = default;

  const std::string& subject() const { return subject_; }
  bool is_busy() const { return executions_ != 0 || !leaders_.empty(); }

  // False while the remaining work only waits for other requests, in a batch or in a join.
  bool is_working() const {
    return working_executions_ != 0 ||
           std::ranges::any_of(leaders_, [](const CompletionTracker* one) {
             return one->working_executions_ != 0;
           });
  }

  // The size of the tensors that its executions hold.
  std::size_t bytes() const { return bytes_; }
  // Whether some of the work cannot be done, so that the source must submit the request again.
  bool is_incomplete() const { return is_incomplete_; }

  // Whether this tracker or a follower is open and not incomplete, so that a retry is of use.
  bool is_awaited() const {
    const auto waits = [](const CompletionTracker& one) {
      return one.is_open_ && !one.is_incomplete_;
    };
    return waits(*this) || std::ranges::any_of(followers_, [&](auto& one) { return waits(*one); });
  }

  // Makes this tracker, and its followers, wait for the leader's executions.
  void follow(CompletionTracker& leader) {
    if (&leader == this || leader.executions_ == 0) return;
    const auto add = [&](CompletionTracker& one) {
      if (&one == &leader || std::ranges::count(one.leaders_, &leader) != 0) return;
      one.leaders_.push_back(&leader);
      leader.followers_.push_back(one.shared_from_this());
    };
    add(*this);
    for (const auto& follower : followers_) add(*follower);
  }

  void mark_incomplete() {
    is_incomplete_ = true;
    for (const auto& follower : followers_) follower->is_incomplete_ = true;
    notify_all();
  }

  virtual void close() { is_open_ = false; }

 protected:
  bool is_open() const { return is_open_; }

 private:
  // Called, in the middle of the core's work, when the tracker may have stopped being busy or
  // working, or has become incomplete.
  virtual void on_change() = 0;

  void notify_all() {
    on_change();
    for (const auto& follower : followers_) follower->on_change();
  }

  std::string subject_;
  std::size_t executions_ = 0;
  std::size_t working_executions_ = 0;
  std::size_t bytes_ = 0;
  std::vector<const CompletionTracker*> leaders_;  // their executions keep them alive
  std::vector<std::shared_ptr<CompletionTracker>> followers_;
  bool is_open_ = true;
  bool is_incomplete_ = false;
};

// One pipeline execution. If it is destroyed before `finish`, the request is marked incomplete.
class CompletionTracker::Work {
 public:
  explicit Work(std::shared_ptr<CompletionTracker> tracker) : tracker_(std::move(tracker)) {
    ++tracker_->executions_;
  }
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;

  ~Work() {
    if (!is_finished_) tracker_->mark_incomplete();
    update(false, 0);
    if (--tracker_->executions_ != 0) return;
    for (const auto& follower : tracker_->followers_)
      std::erase(follower->leaders_, tracker_.get());
    tracker_->notify_all();
    tracker_->followers_.clear();
  }

  void update(bool is_working, std::size_t bytes) {
    tracker_->bytes_ += bytes - std::exchange(bytes_, bytes);  // it wraps to subtract
    if (std::exchange(is_working_, is_working) == is_working) return;
    if (is_working) {
      ++tracker_->working_executions_;
    } else if (--tracker_->working_executions_ == 0) {
      tracker_->notify_all();
    }
  }

  void finish() { is_finished_ = true; }

 private:
  std::shared_ptr<CompletionTracker> tracker_;
  std::size_t bytes_ = 0;
  bool is_working_ = false;
  bool is_finished_ = false;
};

}  // namespace pyruntime
