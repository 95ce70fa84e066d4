// A worker's end of its channel. Only `sleep` blocks.
#pragma once

#include <vector>

#include "channel/doorbell.h"
#include "channel/protocol.h"
#include "channel/worker_memory.h"

namespace pyruntime {

class ServerLink {
 public:
  enum class Event : std::uint8_t { none, job, stop };

  // Takes over the descriptors, which are in the order of WorkerFd.
  ServerLink(const std::vector<int>& fds, bool writes_inputs);

  WorkerMemory& memory() { return memory_; }

  // Sends what is waiting, and claims the next job if there is one. A job's life is: take its
  // `requests`, `begin_compute`, `end_compute`, fill its `responses`, `finish_job`.
  Event poll();
  // Returns when `poll` may have more to do, or on a signal.
  void sleep();

  std::vector<Request>& requests() { return requests_; }
  std::vector<Response>& responses() { return responses_; }
  void begin_compute() { compute_began_ = now(); }
  void end_compute() { compute_ended_ = now(); }
  // Call it after dropping the model's objects: what is still referred to has to be copied.
  void finish_job();

 private:
  static Instant now() { return std::chrono::steady_clock::now(); }
  ChannelPage& page() const { return *reinterpret_cast<ChannelPage*>(channel_.data()); }
  void ring_server();
  Event handle(Message& message);
  bool claim(Message& message);

  SharedMemory channel_;
  Inbox inbox_;
  Outbox outbox_;
  Doorbell doorbell_;
  Doorbell server_doorbell_;
  WorkerMemory memory_;

  JobId job_ = 0;
  std::vector<Request> requests_;
  std::vector<Response> responses_;
  Instant started_;
  Instant compute_began_;
  Instant compute_ended_;
};

}  // namespace pyruntime
