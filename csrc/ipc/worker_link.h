// The server's end of the channel to one worker process (see protocol.h).
//
// A scheduler uses it as its Worker, to offer batches and to cancel requests. Those calls only
// queue messages. Its LinkSet has it give the worker's results to the scheduler when the worker has
// rung, and send what is queued when a pass ends. Nothing here blocks, and every message from the
// worker is validated.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "ipc/model_calls.h"
#include "ipc/shared_buffers.h"
#include "scheduler/scheduler.h"

namespace pyruntime {

class LinkSet;

class WorkerLink final : public Worker {
 public:
  using OnCorrupt = std::function<void(const std::string&)>;

  // See `LinkSet::open`.
  WorkerLink(Core& core, Pool& pool, LinkSet& links);

  // The descriptors to start the worker process with, in the order of WorkerFd.
  std::vector<Descriptor> take_worker_fds() { return std::move(worker_fds_); }

  // Adds the worker to its scheduler, once it has loaded its model. If it ever breaks the protocol,
  // its messages are ignored from then on, and `on_corrupt` is called and should kill it.
  void serve(std::shared_ptr<Scheduler> scheduler, pid_t pid, OnCorrupt on_corrupt);
  // From now on, the worker is told with each batch how many others are busy.
  void report_core_demand() { reports_core_demand_ = true; }
  // Asks the worker to leave its loop, after the batches that it has been offered.
  void stop() { tell(ToWorker::stop); }

  // Handles the worker's messages, if it has rung the doorbell.
  void receive();
  // Whether the worker is asleep, and its next batch will probably take less time than the server
  // would need to sleep and be woken. If so, the engine calls `follow`.
  bool is_worth_following() const;
  // Sends the batch, and yields the core until the worker has sent something. It gives up after the
  // first yield that ends at `limit` or later. The caller must then `receive`.
  void follow(Instant limit);
  // How many batches the worker has been offered and has not finished.
  std::size_t batches() const { return offers_.size(); }
  // These two detect a hung worker: see the Scheduler's methods of the same names.
  Instant silent_since() const { return scheduler_ ? scheduler_->silent_since(*this) : never; }
  Duration time_abandoned(Instant now) {
    return scheduler_ ? scheduler_->time_abandoned(*this, now) : Duration{};
  }

  void offer(BatchId batch, std::span<Call* const> calls) override;
  bool revoke(BatchId batch) override;
  void cancel(CallId call) override { tell(ToWorker::cancel, call); }
  void credit(CallId call, std::size_t cost) override { tell(ToWorker::credit, call, cost); }

 private:
  friend class LinkSet;

  struct Offer {
    BatchId batch;
    std::size_t slot;
    BufferHandle first_handle;
    BufferHandle end_handle;
  };

  ChannelPage& page() const { return *reinterpret_cast<ChannelPage*>(memory_.data()); }
  // The worker has died. Results that it had already sent are still delivered.
  void close(const std::string& cause);
  // Called periodically, to have the worker return memory that it is not using.
  void trim();
  void detach_slabs() { must_wake_ = buffers_.detach() || must_wake_; }
  // Tells the worker whether the server waits only for its one batch.
  void set_awaited(bool is_awaited) {
    if (page().server_is_idle != is_awaited) page().server_is_idle = is_awaited;
  }
  // Sends the queued messages, and wakes the worker if one is urgent.
  void flush(bool is_awaited);
  void tell(ToWorker kind, auto... values) {
    outbox_.post_values(kind, values...);
    must_wake_ = true;
  }
  // Runs `action`, and treats an Error from it as the worker breaking the protocol.
  void guard(auto action);
  Descriptor open_arena_socket();
  void on_idle();
  void send(bool cpu_handoff);
  void wake(bool cpu_handoff);
  void send_response(ModelCallId id, const Response& response);
  void read_messages();
  void handle(Message& message);
  void on_result(Message& message);
  void on_response(Message& message);

  LinkSet& links_;
  bool is_flush_due_ = false;
  std::size_t busy_index_ = 0;  // its place among the set's busy links, while it has a batch

  SharedMemory memory_;
  Outbox outbox_;
  Inbox inbox_;
  Doorbell doorbell_;
  Doorbell server_doorbell_;
  std::vector<Descriptor> worker_fds_;
  SharedBuffers buffers_;
  PutBytes put_bytes_;
  TakeBytes take_bytes_;

  std::shared_ptr<Scheduler> scheduler_;
  pid_t pid_ = 0;
  OnCorrupt on_corrupt_;
  Duration last_batch_time_ = Duration::max();
  bool is_trusted_ = true;
  int trims_until_idle_ = 0;
  bool must_wake_ = false;  // false if the queued messages only free memory, which can wait
  std::deque<Offer> offers_;
  ModelCalls model_calls_;
  CoreDemand::Claim core_claim_;
  bool reports_core_demand_ = false;
};

}  // namespace pyruntime
