// The server's links to all its workers, and which of them have work. The engine's pass visits only
// those, so a worker that is idle costs nothing.
//
// Each worker rings a doorbell of its own, and one epoll instance watches them all. So the kernel
// keeps the list of workers that have written, and they share nothing that one of them could leave
// half changed when it dies. In the other direction, a link reports when it has a message to send.
#pragma once

#include <sys/epoll.h>

#include <memory>
#include <vector>

#include "ipc/worker_link.h"

namespace pyruntime {

class LinkSet {
 public:
  LinkSet(Core& core, Pool& pool);

  // A channel and an arena for a worker that is about to start.
  std::shared_ptr<WorkerLink> open();
  // The worker has gone: its claimed requests fail with `cause`, and the rest wait again.
  void close(WorkerLink& link, const std::string& cause);

  // Readable while a worker has rung since the last `receive`.
  int fd() const { return epoll_.get(); }
  // Handles the messages of the workers that have rung.
  void receive();
  // Sends all queued messages. `awaited` is null, or the link whose one batch is all that the
  // server now waits for, which allows a CPU handoff (cpu_handoff.h).
  void flush(WorkerLink* awaited = nullptr);
  // See `WorkerLink::trim`.
  void trim();

  // Null unless one batch is all that the workers have.
  WorkerLink* sole_busy_link() const {
    return busy_.size() == 1 && busy_[0]->batches() == 1 ? busy_[0] : nullptr;
  }

 private:
  friend class WorkerLink;

  void flush_later(WorkerLink& link);
  void add_busy(WorkerLink& link);
  void remove_busy(WorkerLink& link);

  Core& core_;
  Pool& pool_;
  CoreDemand core_demand_;
  Descriptor epoll_;
  std::vector<epoll_event> rings_;  // has room for every link
  std::vector<WorkerLink*> unflushed_;
  std::vector<WorkerLink*> busy_;
  WorkerLink* awaited_ = nullptr;
  std::uint64_t destroyed_slabs_ = 0;
  // Last, because a link that is destroyed frees other workers' blocks, and so tells their links.
  std::vector<std::shared_ptr<WorkerLink>> links_;
};

}  // namespace pyruntime
