// Counts what is left to do for a request that must be seen through: a Kafka record, which is
// committed only when its side steps, its batches and the pipelines that it feeds have run.
// Whoever holds receipts bounds their number, so a full backlog does not refuse their requests.
#pragma once

#include <memory>
#include <vector>

namespace pyruntime {

class Receipt : public std::enable_shared_from_this<Receipt> {
 public:
  class Work;

  Receipt() = default;
  Receipt(const Receipt&) = delete;
  Receipt& operator=(const Receipt&) = delete;
  virtual ~Receipt() = default;

  bool is_busy() const { return runs_ != 0 || !leaders_.empty(); }
  // False while all that is left waits for other requests, in a batch or in a join.
  bool is_working() const;
  // Of the tensors that its runs hold.
  std::size_t bytes() const { return bytes_; }
  // Some of its work cannot be done, so the request must be made again.
  bool is_undone() const { return is_undone_; }
  // If not, its failures are of no interest, since the request will be made again.
  bool is_awaited() const;

  // Its data goes on with the leader's, in a batch or a join, so it waits for the leader's runs.
  void follow(Receipt& leader);
  void leave_undone();
  virtual void close() { is_open_ = false; }

 protected:
  bool is_open() const { return is_open_; }

 private:
  // It may have ceased to be busy or working, or be undone. Called in the middle of the core's
  // work.
  virtual void on_change() = 0;
  void tell_all();

  std::size_t runs_ = 0;
  std::size_t working_runs_ = 0;
  std::size_t bytes_ = 0;
  std::vector<const Receipt*> leaders_;  // which their runs keep in being
  std::vector<std::shared_ptr<Receipt>> followers_;
  bool is_open_ = true;
  bool is_undone_ = false;
};

// One run of a pipeline. If it is destroyed before it has finished, the request is left undone.
class Receipt::Work {
 public:
  explicit Work(std::shared_ptr<Receipt> receipt) : receipt_(std::move(receipt)) {
    ++receipt_->runs_;
  }
  Work(const Work&) = delete;
  Work& operator=(const Work&) = delete;
  ~Work();

  void update(bool is_working, std::size_t bytes);
  void finish() { is_finished_ = true; }

 private:
  std::shared_ptr<Receipt> receipt_;
  std::size_t bytes_ = 0;
  bool is_working_ = false;
  bool is_finished_ = false;
};

}  // namespace pyruntime
