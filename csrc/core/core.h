// The state machine at the centre of the server. It owns every open call, checks each against its
// model's signature, hands it to the model, and delivers the responses to the caller. It has one
// thread, no I/O and no clock: the engine drives it in the server, and a simulation does in tests.
//
// An event (`submit`, `cancel`, a worker's result or death) only changes state. `run_until_idle`
// then delivers responses, fires timers and lets the schedulers dispatch, until nothing more can
// happen. So no callback runs inside another, and batches are formed from all of one wake-up.
#pragma once

#include "base/timer.h"
#include "core/model.h"
#include "core/model_registry.h"
#include "core/response_cache.h"
#include "core/retries.h"
#include "core/transfers.h"

namespace pyruntime {

class Core {
 public:
  using Warn = std::function<void(const std::string&)>;

  explicit Core(Warn warn) : warn_(std::move(warn)) {}

  ModelRegistry& registry() { return registry_; }
  const ModelRegistry& registry() const { return registry_; }
  Timers& timers() { return timers_; }
  std::size_t open_calls() const { return calls_.size(); }
  const std::shared_ptr<MemoryLimiter>& memory_limiter() const { return memory_limiter_; }
  // For the requests whose model is not known, or not yet.
  const std::shared_ptr<ModelQuota>& common_quota() const { return common_quota_; }

  // Call it once, before any `submit`.
  void open_cache(std::size_t capacity, ResponseCache::Clock clock) {
    cache_.emplace(capacity, clock);
  }
  const ResponseCache* cache() const { return cache_ ? &*cache_ : nullptr; }
  // Call it once, before any tensor is on a GPU.
  void open_transfers(std::shared_ptr<Model> copy_worker) {
    transfers_.set_copy_worker(std::move(copy_worker));
  }
  Transfers& transfers() { return transfers_; }
  // `ModelRegistry::publish`, which also drops the cached answers that it makes stale.
  void publish(const std::string& name, std::vector<std::shared_ptr<Model>> versions);

  Instant now() const { return now_; }
  void set_time(Instant now) { now_ = std::max(now_, now); }

  CallId submit(std::shared_ptr<Model> model, Request request, Caller& caller, std::uint64_t tag,
                Instant deadline = never);
  // The caller gets no more responses for this call. Does nothing after the final response.
  void cancel(CallId id);
  // A paused stream's sender blocks after a few more responses, which are still delivered.
  void set_paused(CallId id, bool is_paused);
  // `Model::abandon`, in order with the requests that have been submitted to the model.
  void abandon(Model& model, const SequenceId& id) {
    if (!transfers_.hold_abandon(model, id)) model.abandon(id);
  }
  void run_until_idle();
  // Calls `callback` once, at the end of the first `run_until_idle` that leaves the model with no
  // backlog and, if `counts_calls`, no open call. A replaced version may stop then.
  void when_drained(std::shared_ptr<Model> model, bool counts_calls,
                    std::function<void()> callback) {
    drain_watches_.push_back({std::move(model), counts_calls, std::move(callback)});
  }

  // Null once the call's final response has been delivered.
  const Call* find(CallId id) const;
  // False once its caller has left, or its deadline has passed.
  static bool is_awaited(const Call& call) { return call.caller_ != nullptr; }
  // Whether the call can never end, because of a deadlock.
  bool is_stuck(CallId id, DeadlockSearch& search) const;
  // Whether the call is paused, and its caller is deadlocked and so will never resume it.
  bool is_paused_forever(const Call& call, DeadlockSearch& search) const {
    return call.is_paused && call.caller_ != nullptr &&
           call.caller_->is_reader_stuck(call.tag_, search);
  }

  // Models call this to answer. After a final response, the model must not touch the call.
  void respond(Call& call, Response&& response);
  // Models call this to have their `dispatch` called once the pending events have been handled.
  void wake(Model& model);

 private:
  friend class Retries;
  friend class Transfers;

  struct DrainWatch {
    std::shared_ptr<Model> model;
    bool counts_calls;
    std::function<void()> callback;
  };

  void start(Call& call, Instant deadline);
  // Validates the call and looks in the cache. Returns false if that has answered it.
  bool admit(Call& call);
  void refuse(Call& call, Status status);
  void record(Call& call, Response& response);
  bool answer_from_cache(Call& call);
  void expire(Call& call);
  void end(Call& call, const Response& last);
  bool deliver_one();
  bool dispatch_one();
  bool report_one_drained();

  Warn warn_;
  Instant now_;
  Timers timers_;
  std::shared_ptr<MemoryLimiter> memory_limiter_ = std::make_shared<MemoryLimiter>();
  std::shared_ptr<ModelQuota> common_quota_ = std::make_shared<ModelQuota>(memory_limiter_);
  ModelRegistry registry_;
  std::optional<ResponseCache> cache_;
  Transfers transfers_{*this};
  Retries retries_{*this};
  CallId last_id_ = 0;
  std::unordered_map<CallId, Call> calls_;
  std::deque<std::pair<Call*, Response>> responses_;
  std::deque<std::shared_ptr<Model>> dispatch_queue_;
  std::vector<DrainWatch> drain_watches_;
};

}  // namespace pyruntime
