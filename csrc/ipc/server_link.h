// A worker process's end of its channel to the server (see protocol.h).
//
// The worker's Cython code (pyruntime/worker/native) uses it to receive batches, send responses,
// and call other models. Any of the model's threads may use it while holding the GIL. Only `sleep`
// is called without the GIL.
//
// Nothing here waits for a particular message. A thread that needs one checks for it in a loop of
// `pump`, `prepare_sleep`, `sleep` and `end_sleep`. The first thread to wait sleeps on the
// doorbell, and any others sleep until that one wakes.
#pragma once

#include <atomic>
#include <deque>
#include <thread>
#include <unordered_map>
#include <vector>

#include "ipc/protocol.h"
#include "ipc/worker_memory.h"

namespace pyruntime {

// One request of a batch, and the response that the model gives it.
struct BatchItem {
  CallId call;
  std::string trace_context;
  Request request;
  Response response{};
  bool has_response = false;  // false if the model responds through a sender
  bool is_rescheduled = false;
};

// A request that the model makes to another model.
struct ModelCall {
  std::string model;
  std::int64_t version = -1;
  bool takes_stream = false;
  Request request;
  std::vector<bool> may_lend;  // by input: whether it stays unchanged until the call ends
};

class ServerLink {
 public:
  // Takes over the descriptors, which are in the order of WorkerFd.
  ServerLink(const std::vector<int>& fds, bool writes_inputs, DeviceMemory& devices);

  WorkerMemory& memory() { return memory_; }
  bool is_decoupled() const { return is_decoupled_; }
  CoreReport core_report() const { return page().core_report.load(std::memory_order_relaxed); }
  // Whether the current batch would be unable to finish while this thread waits.
  bool would_block_batch() const {
    return !batch_.empty() && (!is_decoupled_ || std::this_thread::get_id() == main_thread_);
  }

  // Sends and receives what it can without blocking.
  void pump();
  bool is_flushed() const { return outbox_.empty(); }

  struct SleepPlan {
    bool uses_doorbell = false;  // this is the first thread to wait
    bool can_skip = false;       // there is already something to do
    std::uint32_t wakeups = 0;   // otherwise, the thread sleeps until `wakeups_` differs from this
  };
  SleepPlan prepare_sleep();
  void sleep(const SleepPlan& plan);  // ends early on a signal
  void end_sleep(const SleepPlan& plan);

  // For each batch, in this order: call `claim_batch`, take the requests from `batch()`, call
  // `begin_compute`, run the model, call `end_compute`, fill in the responses, drop the Python
  // objects, and call `finish_batch`. An output that the model still refers to then is copied.
  // `claim_batch` returns false if no batch is on offer.
  bool claim_batch();
  bool must_stop() const { return is_stopping_ && offers_.empty(); }
  std::vector<BatchItem>& batch() { return batch_; }
  void begin_compute() { compute_began_ = now(); }
  void end_compute() { compute_ended_ = now(); }
  void finish_batch();

  // For responses that a model sends separately from the batch's result. A call is open from when
  // its batch is claimed until its final response. `has_credit` is false while the client is too
  // far behind for another response to be sent.
  void close_call(CallId call) { open_calls_.erase(call); }  // it is answered in the result
  bool is_cancelled(CallId call) const {
    const auto open = open_calls_.find(call);
    return open != open_calls_.end() && open->second.is_cancelled;
  }
  bool has_credit(CallId call) const {
    const auto open = open_calls_.find(call);
    return open == open_calls_.end() || open->second.is_cancelled ||
           open->second.uncredited < stream_credit;
  }
  void send(CallId call, const Response& response);

  // For calls to other models.
  ModelCallId call_model(const ModelCall& call);
  bool has_response_to(ModelCallId id) const { return !model_calls_.at(id).waiting.empty(); }
  // Makes `take_ready_calls` report this call once it has a response.
  void watch_call(ModelCallId id) {
    if (has_response_to(id)) return ready_calls_.push_back(id);
    model_calls_.at(id).is_watched = true;
  }
  bool has_ready_calls() const { return !ready_calls_.empty(); }
  std::vector<ModelCallId> take_ready_calls() { return std::exchange(ready_calls_, {}); }
  Response take_response_to(ModelCallId id);
  void cancel_model_call(ModelCallId id);
  // Discards the call's present and future responses, without cancelling it.
  void forget_model_call(ModelCallId id) {
    const auto state = model_calls_.extract(id);
    if (state && state.mapped().is_open) report_read(id, never_reads);
  }

 private:
  struct OpenCall {
    Instant started;
    std::size_t uncredited = 0;  // the cost of responses that the server has not delivered
    bool is_cancelled = false;
  };

  static Instant now() { return std::chrono::steady_clock::now(); }
  ChannelPage& page() const { return *reinterpret_cast<ChannelPage*>(channel_.data()); }
  void post(ToServer kind, auto write);
  void push();
  void ring_server() {
    if (!page().server_was_rung.exchange(true)) server_doorbell_.ring();
  }
  bool ask_for_room();
  void handle(Message& message);

  SharedMemory channel_;
  Inbox inbox_;
  Outbox outbox_;
  Doorbell doorbell_;
  Doorbell server_doorbell_;
  WorkerMemory memory_;
  PutBytes put_bytes_ = [this](const BufferRef& bytes) { memory_.put_bytes(outbox_, bytes); };
  TakeBytes take_bytes_ = [this](Message& message) { return memory_.take_bytes(message); };

  std::thread::id main_thread_ = std::this_thread::get_id();
  bool has_sleeper_ = false;
  std::atomic<std::uint32_t> wakeups_ = 0;  // of the thread that sleeps on the doorbell
  std::size_t other_waiters_ = 0;

  std::deque<std::string> offers_;  // batches' messages, not yet claimed
  bool is_stopping_ = false;
  bool is_decoupled_ = false;
  BatchId batch_id_ = 0;
  std::vector<BatchItem> batch_;
  Instant started_;
  Instant compute_began_;
  Instant compute_ended_;

  std::unordered_map<CallId, OpenCall> open_calls_;
  ModelCallId last_model_call_ = 0;
  struct ModelCallState {
    std::deque<Response> waiting;
    std::size_t read = 0;  // bytes taken, of which the server has not been told
    bool is_open = true;
    bool is_watched = false;
  };
  void report_read(ModelCallId id, std::size_t bytes);
  std::unordered_map<ModelCallId, ModelCallState> model_calls_;
  std::vector<ModelCallId> ready_calls_;
};

}  // namespace pyruntime
