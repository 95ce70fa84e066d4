// The request and the response that pass through the core, whatever protocol they came by, and
// `Caller`, the interface of whoever waits for a response.
#pragma once

#include "base/status.h"
#include "base/time.h"
#include "core/cuda_ranges.h"
#include "core/memory_limiter.h"
#include "core/tensor.h"

namespace pyruntime {

class CompletionTracker;
class ConnectionQuota;
class HostCopies;
class Trace;
class DeadlockSearch;
struct Origin;
struct Packet;

using CallId = std::uint64_t;  // never zero, never reused, and rising with arrival

// 42 and "42" are different sequences.
using SequenceId = std::variant<std::uint64_t, std::string>;

// Zero and the empty string name no sequence.
inline bool is_sequence(const SequenceId& id) {
  const auto* number = std::get_if<std::uint64_t>(&id);
  return number != nullptr ? *number != 0 : !std::get<std::string>(id).empty();
}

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
  std::shared_ptr<Origin> origin{};   // see graph/feeds.cpp
  bool is_from_shared_batch = false;  // the data comes from a batch of several callers' rows
  std::shared_ptr<CompletionTracker> tracker{};  // set if the source must know when all is done
};

// Replaces `context` by a copy that may be changed, since the request's other steps share it.
inline Context& edit(std::shared_ptr<const Context>& context) {
  auto copy = std::make_shared<Context>(*context);
  context = copy;
  return *copy;
}

// Backpressure on a call that has been admitted, and so can no longer be refused.
//
// A request may carry a Throttle, which its scheduler asks before it starts the call. A connection
// with too many unread responses is one (core/connection_quota.h). So is a graph's step whose
// outputs are larger than its inputs, when memory is short.
class Throttle {
 public:
  // Whether a call with this `Request::rank` must wait for now. If so, all higher ranks must too.
  virtual bool delays(std::uint64_t rank) = 0;
  // The connection that will read the response, or null if no client reads it directly.
  virtual ConnectionQuota* connection() { return nullptr; }

 protected:
  ~Throttle() = default;
};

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
  std::shared_ptr<HostCopies> host_copies{};
  // A later answer would miss the client's deadline, so load shedding may drop the call.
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
