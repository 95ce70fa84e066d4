// Counts what is left to do for a request that must be seen through: a Kafka record, which is
// committed only when its side steps, its batches and the pipelines that it feeds have run.
// Whoever holds receipts bounds their number, so a full backlog does not refuse their requests.
#pragma once

#include <memory>
#include <string>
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
  bool is_busy() const { return runs_ != 0 || !leaders_.empty(); }
  // False while all that is left waits for other requests, in a batch or in a join.
  bool is_working() const;
  // Of the tensors that its runs hold.
  std::size_t bytes() const { return bytes_; }
  // Some of its work cannot be done, so the request must be made again.
  bool is_incomplete() const { return is_incomplete_; }
  // If not, its failures are of no interest, since the request will be made again.
  bool is_awaited() const;

  // Its data goes on with the leader's, in a batch or a join, so it waits for the leader's runs.
  void follow(CompletionTracker& leader);
  void mark_incomplete();
  virtual void close() { is_open_ = false; }

 protected:
  bool is_open() const { return is_open_; }

 private:
  // It may have ceased to be busy or working, or be undone. Called in the middle of the core's
  // work.
  virtual void on_change() = 0;
  void tell_all();

  std::string subject_;
  std::size_t runs_ = 0;
  std::size_t working_runs_ = 0;
  std::size_t bytes_ = 0;
  std::vector<const CompletionTracker*> leaders_;  // which their runs keep in being
  std::vector<std::shared_ptr<CompletionTracker>> followers_;
  bool is_open_ = true;
  bool is_incomplete_ = false;
};

// One run of a pipeline. If it is destroyed before it has finished, the request is left undone.
class CompletionTracker::Work {
 public:
  explicit Work(std::shared_ptr<CompletionTracker> tracker) : tracker_(std::move(tracker)) {
    ++tracker_->runs_;
  }
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work();

  void update(bool is_working, std::size_t bytes);
  void finish() { is_finished_ = true; }

 private:
  std::shared_ptr<CompletionTracker> tracker_;
  std::size_t bytes_ = 0;
  bool is_working_ = false;
  bool is_finished_ = false;
};

}  // namespace pyruntime
