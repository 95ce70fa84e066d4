// The request and the response that pass through the core, whatever protocol they came by, and
// `Caller`, the interface of whoever waits for a response.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/status.h"
#include "base/time.h"
#include "core/cuda_ranges.h"
#include "core/memory_limiter.h"
#include "core/tensor.h"
#include "core/throttle.h"

namespace pyruntime {

class CompletionTracker;
class Trace;
class DeadlockSearch;
struct Origin;
struct Packet;

using CallId = std::uint64_t;  // never zero, never reused, and rising with arrival

// 42 and "42" are different sequences. Zero means none.
using SequenceId = std::variant<std::uint64_t, std::string>;

// Names are in lower case, and may repeat.
using Headers = std::vector<std::pair<std::string, std::string>>;

// The part of a client's request that every step of a graph sees.
struct Context {
  std::string id;
  Parameters parameters;         // without those that have a field here
  std::uint64_t priority = 0;    // 1 is the highest; zero is the model's default
  std::uint64_t timeout_us = 0;  // for each queue, where its policy allows; zero is none
  SequenceId sequence_id;
  bool sequence_start = false;
  bool sequence_end = false;
  Headers headers{};        // only for a model that `reads_headers`
  std::string key{};        // a message's key, by which fed pipelines may join
  std::string server_id{};  // of a request to a pipeline: a secret that only its caller is told
  std::shared_ptr<Origin> origin{};   // see graph/feeds.h
  bool is_from_shared_batch = false;  // the data comes from a batch of several callers' rows
  std::shared_ptr<CompletionTracker> tracker{};  // set if the source must know when all is done
};

// Replaces `context` by a copy that may be changed, since the request's other steps share it.
inline Context& edit(std::shared_ptr<const Context>& context) {
  auto copy = std::make_shared<Context>(*context);
  context = copy;
  return *copy;
}

struct Request {
  std::shared_ptr<const Context> context;  // never null
  Tensors inputs;
  std::vector<std::string> outputs;  // empty asks for all
  std::shared_ptr<Trace> trace{};    // null unless it is sampled
  CallId parent = 0;                 // the graph's or the model's call that made this one
  bool blocks_worker = false;        // some model instance can do nothing else until it is answered
  Instant deadline = never;          // the client's, for a step that must pass it on
  // In place of `inputs`, for a model that `takes_packets`. It is answered with a packet.
  std::shared_ptr<Packet> packet{};
  bool takes_device_outputs = false;  // if not, the caller is given host memory alone
  std::shared_ptr<CudaRanges> cuda_ranges{};
  // An answer after this time would make the client's deadline pass, so load shedding may drop the
  // call.
  Instant due = never;
  Reservation reservation{};             // for a client's request; a step's is counted by its graph
  std::shared_ptr<Throttle> throttle{};  // never on a call that `blocks_worker`
  std::uint64_t rank = 0;                // its order among the calls that share its throttle
  bool is_step = false;                  // a graph made it, for a request that has been admitted
  bool is_side_work = false;             // a step that no client's answer depends on

  // Whether there is a use for an output that stays on a GPU.
  bool wants_device_outputs() const {
    return takes_device_outputs || (cuda_ranges && !cuda_ranges->outputs.empty());
  }
};

// Where a request's time went. A graph's is the sum of its steps'.
struct Timing {
  Duration queue{};
  Duration compute_input{};
  Duration compute_infer{};
  Duration compute_output{};

  Timing& operator+=(const Timing& other) {
    queue += other.queue;
    compute_input += other.compute_input;
    compute_infer += other.compute_infer;
    compute_output += other.compute_output;
    return *this;
  }
};

struct Response {
  Status status{};
  Tensors outputs{};  // in order; names may repeat
  Parameters parameters{};
  Timing timing{};
  std::uint32_t rows = 0;  // the request's batch size; zero from a model that does not batch
  // A decoupled model gives any number of responses, errors among them, and then a final one.
  bool is_final = true;
  bool is_empty = false;              // it says only that the call has ended
  std::shared_ptr<Packet> packet{};   // in place of `outputs`; it may go with any `status`
  bool is_too_late = false;           // the call was dropped: see `Request::due`
  bool is_from_shared_batch = false;  // see `Context`

  // Roughly the memory that it holds while it waits.
  std::size_t weight() const {
    std::size_t bytes = sizeof *this + status.message.size();
    for (const Tensor& output : outputs) bytes += sizeof output + output.data.size();
    return bytes;
  }
};

inline Response cancelled_response() {
  return {.status = {Code::cancelled, "the request was cancelled"}};
}

// Whoever waits for a response, such as a connection or a graph's execution.
class Caller {
 public:
  // Each call gets exactly one final response, unless it was cancelled. None comes from inside
  // `submit` or `cancel`. `tag` is the number given to `submit`.
  virtual void on_response(std::uint64_t tag, Response response) = 0;
  // For a call that it has paused: whether a deadlock keeps it from ever resuming the call.
  virtual bool is_reader_stuck(std::uint64_t /*tag*/, DeadlockSearch&) const { return false; }

 protected:
  ~Caller() = default;
};

}  // namespace pyruntime
