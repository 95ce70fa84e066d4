// A worker's end of its channel.
//
// Any of the model's threads may use it, one at a time: under the GIL. Only `sleep` is called
// without it. A thread that waits for something goes round `pump`, `prepare_sleep`, `sleep` and
// `end_sleep`. The first to wait sleeps on the doorbell, and the others until that one wakes.
#pragma once

#include <atomic>
#include <deque>
#include <thread>
#include <unordered_map>
#include <vector>

#include "ipc/doorbell.h"
#include "ipc/protocol.h"
#include "ipc/worker_memory.h"

namespace pyruntime {

// A request of a batch.
struct Assignment {
  CallId call;
  std::string trace_context;
  Request request;
  Response response{};
  bool has_response = false;  // false if the model answers through a sender
  bool is_rescheduled = false;
};

// A request that the model makes.
struct ModelCall {
  std::string model;
  std::int64_t version = -1;
  bool takes_stream = false;
  Request request;
  std::vector<bool> may_lend;  // for each input: it will not change until the call has ended
};

class ServerLink {
 public:
  // Takes over the descriptors, which are in the order of WorkerFd.
  ServerLink(const std::vector<int>& fds, bool writes_inputs, DeviceMemory& devices);

  WorkerMemory& memory() { return memory_; }
  bool is_decoupled() const { return is_decoupled_; }
  // Whether the batch that is running could not end while this thread waits.
  bool would_block_batch() const {
    return !batch_.empty() && (!is_decoupled_ || std::this_thread::get_id() == main_thread_);
  }

  // Sends and receives what it can without blocking.
  void pump();
  bool is_flushed() const { return outbox_.empty(); }

  struct Nap {
    bool is_on_doorbell = false;
    bool is_needless = false;
    std::uint32_t round = 0;
  };
  Nap prepare_sleep();
  void sleep(const Nap& nap);  // ends early on a signal
  void end_sleep(const Nap& nap);

  // A batch's life: `claim_job`, take its requests, `begin_compute`, `end_compute`, fill in the
  // responses, drop the model's objects (what is still referred to has to be copied), `finish_job`.
  bool claim_batch();
  bool must_stop() const { return is_stopping_ && offers_.empty(); }
  std::vector<Assignment>& batch() { return batch_; }
  void begin_compute() { compute_began_ = now(); }
  void end_compute() { compute_ended_ = now(); }
  void finish_batch();

  // Answering apart from the batch. A call is open from its claim to its final response.
  void close_call(CallId call) { open_calls_.erase(call); }  // the batch answers it
  bool is_cancelled(CallId call) const;
  bool has_credit(CallId call) const;
  void send(CallId call, const Response& response);

  // Calling other models.
  ModelCallId call_model(const ModelCall& call);
  bool has_answer(ModelCallId id) const { return !answers_.at(id).waiting.empty(); }
  // The call is among the next `take_answered` once it has an answer.
  void await_answer(ModelCallId id);
  bool has_answered() const { return !answered_.empty(); }
  std::vector<ModelCallId> take_answered() { return std::exchange(answered_, {}); }
  Response take_answer(ModelCallId id);
  void cancel_model_call(ModelCallId id);
  void forget_model_call(ModelCallId id);

 private:
  struct OpenCall {
    Instant started;
    std::size_t uncredited = 0;
    bool is_cancelled = false;
  };

  static Instant now() { return std::chrono::steady_clock::now(); }
  ChannelPage& page() const { return *reinterpret_cast<ChannelPage*>(channel_.data()); }
  void post(ToServer kind, auto write);
  void post_dropped_slabs();
  void push();
  void ring_server();
  bool ask_for_room();
  void handle(Message& message);

  SharedMemory channel_;
  Inbox inbox_;
  ExportQueue outbox_;
  Doorbell doorbell_;
  Doorbell server_doorbell_;
  WorkerMemory memory_;

  std::thread::id main_thread_ = std::this_thread::get_id();
  bool has_sleeper_ = false;
  std::atomic<std::uint32_t> round_ = 0;  // counts the sleeper's wakings
  std::size_t followers_ = 0;

  std::deque<std::string> offers_;  // batches' messages, not yet claimed
  bool is_stopping_ = false;
  bool is_decoupled_ = false;
  BatchId batch_id_ = 0;
  std::vector<Assignment> batch_;
  Instant started_;
  Instant compute_began_;
  Instant compute_ended_;

  std::unordered_map<CallId, OpenCall> open_calls_;
  ModelCallId last_model_call_ = 0;
  struct Answers {
    std::deque<Response> waiting;
    std::size_t read = 0;  // bytes taken, of which the server has not been told
    bool is_open = true;
    bool is_awaited = false;
  };
  void report_read(ModelCallId id, std::size_t bytes);
  std::unordered_map<ModelCallId, Answers> answers_;
  std::vector<ModelCallId> answered_;
};

}  // namespace pyruntime
