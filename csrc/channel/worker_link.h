// The server's end of one worker's channel. It checks all that the worker says, and never blocks.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <unordered_map>

#include "channel/doorbell.h"
#include "channel/protocol.h"
#include "pool/pool.h"
#include "schedule/scheduler.h"

namespace pyruntime {

class WorkerLink final : public Worker {
 public:
  using OnCorrupt = std::function<void(const std::string&)>;

  WorkerLink(Pool& pool, const Doorbell& server_doorbell);
  WorkerLink(const WorkerLink&) = delete;
  WorkerLink& operator=(const WorkerLink&) = delete;
  ~WorkerLink();

  // In the order of WorkerFd.
  std::vector<Descriptor> take_worker_fds() { return std::move(worker_fds_); }

  // The worker has loaded its model. If it ever breaks the protocol, it is no longer heard, and
  // `on_corrupt` should kill it.
  void serve(std::shared_ptr<Scheduler> scheduler, pid_t pid, OnCorrupt on_corrupt);
  // Asks the worker to leave its loop, after the jobs that it has been offered.
  void stop();
  // The worker is dead. What it had finished still counts.
  void close(const std::string& cause);

  // Hands the worker's results, if it has rung, to the scheduler.
  void receive();
  // Sends what has been posted, and wakes the worker if it should know. `is_idle` says that the
  // server has nothing to do but wait for one job, so it can hand its core to the worker and back.
  void flush(bool is_idle);
  std::size_t jobs() const { return offers_.size(); }
  // Has the worker give back the memory and the mappings that it no longer needs.
  void trim();

  void offer(JobId job, std::span<Call* const> calls) override;
  bool revoke(JobId job) override;
  void cancel(CallId) override {}
  void credit(CallId, std::size_t) override {}

 private:
  struct Offer {
    JobId job;
    std::size_t slot;
    LoanId first_loan;
    LoanId end_loan;
  };

  ChannelPage& page() const { return *reinterpret_cast<ChannelPage*>(memory_.data()); }
  void guard(auto action);
  void post(ToWorker kind, auto... parts);
  bool attach(const Arena& arena);
  void put_bytes(const Lease& bytes);
  Lease take_bytes(Message& message);
  void read_messages();
  void on_result(Message& message);
  void on_repay(Message& message);

  Pool& pool_;
  SharedMemory memory_;
  Outbox outbox_;
  Inbox inbox_;
  Doorbell doorbell_;
  Descriptor arena_socket_;
  std::shared_ptr<WorkerArena> arena_;
  std::vector<Descriptor> worker_fds_;

  std::shared_ptr<Scheduler> scheduler_;
  pid_t pid_ = 0;
  OnCorrupt on_corrupt_;
  Duration last_job_ = Duration::max();
  bool is_heard_ = true;
  bool must_wake_ = false;
  std::deque<Offer> offers_;
  std::map<ArenaId, std::weak_ptr<const Arena>> attached_;
  // Inputs that the worker may still read. A cancel or a timeout does not end a loan: only the
  // worker's word, or its death, does.
  std::unordered_map<LoanId, Lease> loans_;
  LoanId next_loan_ = 1;
  std::map<std::size_t, Lease> handed_over_;  // by offset, within the message being read
};

}  // namespace pyruntime
