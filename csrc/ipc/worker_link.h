// The server's end of one worker's channel. It checks all that the worker says, and never blocks.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "ipc/doorbell.h"
#include "ipc/loans.h"
#include "ipc/model_calls.h"
#include "scheduler/scheduler.h"

namespace pyruntime {

class WorkerLink final : public Worker {
 public:
  using OnCorrupt = std::function<void(const std::string&)>;

  WorkerLink(Core& core, Pool& pool, const Doorbell& server_doorbell);

  // In the order of WorkerFd.
  std::vector<Descriptor> take_worker_fds() { return std::move(worker_fds_); }

  // The worker has loaded its model. If it ever breaks the protocol, it is no longer heard, and
  // `on_corrupt` should kill it.
  void serve(std::shared_ptr<Scheduler> scheduler, pid_t pid, OnCorrupt on_corrupt);
  // Asks the worker to leave its loop, after the batches that it has been offered.
  void stop() { tell(ToWorker::stop); }
  // The worker is dead. What it had finished still counts.
  void close(const std::string& cause);

  // Acts on the worker's messages, if it has rung, and says whether it had.
  bool receive();
  // Sends what has been posted, and wakes the worker if it should know. `is_idle` says that the
  // server has nothing to do but wait for one batch, so it can hand its core to the worker and
  // back.
  void flush(bool is_idle);
  // Whether the worker sleeps, and its batch should be over sooner than the server could sleep and
  // be woken.
  bool is_worth_following() const;
  // In place of `flush(true)`: the server stands aside for the worker on its own core, and must
  // then `receive`. The batch need not have ended.
  void follow();
  std::size_t batches() const { return offers_.size(); }
  // See `Scheduler::silent_since`.
  Instant silent_since() const { return scheduler_ ? scheduler_->silent_since(*this) : never; }
  Duration time_abandoned(Instant now) {
    return scheduler_ ? scheduler_->time_abandoned(*this, now) : Duration{};
  }
  void trim();

  void offer(BatchId batch, std::span<Call* const> calls) override;
  bool revoke(BatchId batch) override;
  void cancel(CallId call) override { tell(ToWorker::cancel, call); }
  void credit(CallId call, std::size_t cost) override { tell(ToWorker::credit, call, cost); }

 private:
  struct Offer {
    BatchId batch;
    std::size_t slot;
    LoanId first_loan;
    LoanId end_loan;
  };

  ChannelPage& page() const { return *reinterpret_cast<ChannelPage*>(memory_.data()); }
  void tell(ToWorker kind, auto... values) {
    outbox_.post_values(kind, values...);
    must_wake_ = true;
  }
  void guard(auto action);
  Descriptor open_arena_socket();
  void send(bool hands_off);
  void wake(bool hands_off);
  void answer(ModelCallId id, const Response& response);
  void read_messages();
  void handle(Message& message);
  void on_result(Message& message);
  void on_response(Message& message);

  SharedMemory memory_;
  ExportQueue outbox_;
  Inbox inbox_;
  Doorbell doorbell_;
  std::vector<Descriptor> worker_fds_;
  Loans loans_;
  PutBytes put_bytes_;
  TakeBytes take_bytes_;

  std::shared_ptr<Scheduler> scheduler_;
  pid_t pid_ = 0;
  OnCorrupt on_corrupt_;
  Duration last_batch_ = Duration::max();
  bool is_heard_ = true;
  int trims_until_rest_ = 0;
  bool must_wake_ = false;  // what only frees memory can wait for the worker's next batch
  std::deque<Offer> offers_;
  ModelCalls model_calls_;
};

}  // namespace pyruntime
