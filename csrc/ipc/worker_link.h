// The server's end of the channel to one worker process (see protocol.h).
//
// A scheduler uses it as its Worker, to offer batches and to cancel requests. Those calls only
// queue messages. On each pass of the event loop, the engine calls `receive` to give the worker's
// results to the scheduler, and `flush` to send what is queued. Nothing here blocks, and every
// message from the worker is validated.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "ipc/model_calls.h"
#include "ipc/shared_buffers.h"
#include "scheduler/scheduler.h"

namespace pyruntime {

class WorkerLink final : public Worker {
 public:
  using OnCorrupt = std::function<void(const std::string&)>;

  WorkerLink(Core& core, Pool& pool, const Doorbell& server_doorbell, CoreDemand& demand);

  // The descriptors to start the worker process with, in the order of WorkerFd.
  std::vector<Descriptor> take_worker_fds() { return std::move(worker_fds_); }

  // Adds the worker to its scheduler, once it has loaded its model. If it ever breaks the protocol,
  // its messages are ignored from then on, and `on_corrupt` is called and should kill it.
  void serve(std::shared_ptr<Scheduler> scheduler, pid_t pid, OnCorrupt on_corrupt);
  // From now on, the worker is told with each batch how many others are busy.
  void report_core_demand() { reports_core_demand_ = true; }
  // Asks the worker to leave its loop, after the batches that it has been offered.
  void stop() { tell(ToWorker::stop); }
  // Call this when the worker has died. Results that it had already sent are still delivered.
  void close(const std::string& cause);

  // Handles the worker's messages if it has rung the doorbell, and returns whether it had.
  bool receive();
  // Sends the queued messages, and wakes the worker if one is urgent. `is_idle` says that the
  // server is waiting only for this worker's one batch, which allows a CPU handoff (cpu_handoff.h).
  void flush(bool is_idle);
  // Whether the worker is asleep, and its next batch will probably take less time than the server
  // would need to sleep and be woken. If so, the engine calls `follow` instead of `flush`.
  bool is_worth_following() const;
  // Sends the batch, wakes the worker on this core, and yields the core to it. The caller must then
  // `receive`, though the batch may not have ended yet.
  void follow();
  // How many batches the worker has been offered and has not finished.
  std::size_t batches() const { return offers_.size(); }
  // These two detect a hung worker: see the Scheduler's methods of the same names.
  Instant silent_since() const { return scheduler_ ? scheduler_->silent_since(*this) : never; }
  Duration time_abandoned(Instant now) {
    return scheduler_ ? scheduler_->time_abandoned(*this, now) : Duration{};
  }
  // Called periodically, to have the worker return memory that it is not using.
  void trim();

  void offer(BatchId batch, std::span<Call* const> calls) override;
  bool revoke(BatchId batch) override;
  void cancel(CallId call) override { tell(ToWorker::cancel, call); }
  void credit(CallId call, std::size_t cost) override { tell(ToWorker::credit, call, cost); }

 private:
  struct Offer {
    BatchId batch;
    std::size_t slot;
    BufferHandle first_handle;
    BufferHandle end_handle;
  };

  ChannelPage& page() const { return *reinterpret_cast<ChannelPage*>(memory_.data()); }
  void tell(ToWorker kind, auto... values) {
    outbox_.post_values(kind, values...);
    must_wake_ = true;
  }
  // Runs `action`, and treats an Error from it as the worker breaking the protocol.
  void guard(auto action);
  Descriptor open_arena_socket();
  void send(bool cpu_handoff);
  void wake(bool cpu_handoff);
  void send_response(ModelCallId id, const Response& response);
  void read_messages();
  void handle(Message& message);
  void on_result(Message& message);
  void on_response(Message& message);

  SharedMemory memory_;
  Outbox outbox_;
  Inbox inbox_;
  Doorbell doorbell_;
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
