// Connects the core to the operating system: the clock, a timer, the pool and the workers'
// channels. A server has one engine. Only the event loop's thread calls it, with the GIL held.
//
// Frontends `submit` calls and then ask for a pass. A pass runs the core until it is idle, and then
// writes once to each worker and each connection that has output. The event loop also starts one
// when `doorbell_fd` (a worker has sent something) or `timer_fd` is readable.
#pragma once

#include "core/core.h"
#include "engine/bulk_jobs.h"
#include "engine/polling_policy.h"
#include "ipc/link_set.h"
#include "pool/pool.h"
#include "trace/tracer.h"

namespace pyruntime {

// Something that collects its output during a pass, such as a connection, and writes it at the end.
class Flushable {
 public:
  virtual void flush() = 0;

 protected:
  ~Flushable() = default;

 private:
  friend class Engine;
  bool is_flush_due_ = false;
};

class Engine {
 public:
  Engine(std::size_t pool_bytes, Core::Warn warn);

  static Instant now() { return std::chrono::steady_clock::now(); }

  Core& core() { return core_; }
  Pool& pool() { return pool_; }
  Tracer& tracer() { return tracer_; }
  // From now on, the whole process's freed heap goes back to the system with the pool's pages.
  void trim_heap_too() { trims_heap_ = true; }

  // Clients may send nothing while it starts, and no START once it is stopping.
  enum class Phase : std::uint8_t { starting, serving, leaving, stopping };
  Phase phase() const { return phase_; }
  void set_phase(Phase phase) { phase_ = phase; }

  // The model that serves `name` and `version` ("" for the latest). Throws Error if none does.
  std::shared_ptr<Model> look_up(std::string_view name, std::string_view version,
                                 const Context& context = {}) const;
  // For a client's request that is to be submitted: see `ModelRegistry::find` and `Phase`.
  std::shared_ptr<Model> find(std::string_view name, std::string_view version,
                              const Context& context);

  // Starts a call, which gets under way at the next `run_pass`. A request that does not fit the
  // model is answered with an error like any other, and one unanswered at `deadline` likewise.
  CallId submit(std::shared_ptr<Model> model, Request request, Caller& caller, std::uint64_t tag,
                Instant deadline = never);
  // The caller gets no more responses, and may be destroyed. Does nothing after the final response.
  void cancel(CallId call) { core_.cancel(call); }
  // For a caller whose client reads slowly: the model's sender blocks after a few more responses.
  void pause(CallId call) { core_.set_paused(call, true); }
  void resume(CallId call) { core_.set_paused(call, false); }

  // Calls `flush` once, when this pass ends. A connection must withdraw before it dies.
  void flush_later(Flushable& connection) {
    if (!std::exchange(connection.is_flush_due_, true)) unflushed_.push_back(&connection);
  }
  void withdraw(Flushable& connection);

  // Does all the work that is ready: delivers responses, dispatches batches, wakes workers and
  // flushes connections. Call it after submitting or cancelling. During a pass, it extends that.
  void run_pass();
  // Like `run_pass`, but waits until the event loop has read all its ready sockets, so that one
  // pass serves them all. `defer` must make the loop call `on_deferred` before it next sleeps. If
  // the same `reader` calls twice in a row, it is taken for the only client, and served at once.
  void run_pass_soon(const void* reader = nullptr);
  void defer_with(std::function<void()> defer) { defer_ = std::move(defer); }
  void on_deferred();
  // From now on, the loop stays awake for a result or a request that is about to come.
  void allow_polling() { is_polling_allowed_ = true; }

  int doorbell_fd() const { return links_.fd(); }
  void on_doorbell();
  int timer_fd() const { return timer_.get(); }
  void on_timer();
  BulkJobs& bulk_jobs() { return bulk_jobs_; }
  // When `bulk_jobs().fd()` is readable.
  void on_bulk_done() {
    core_.set_time(now());
    bulk_jobs_.finish();
    run_pass();
  }

  // A channel and an arena for a worker that is about to start.
  std::shared_ptr<WorkerLink> open_link() { return links_.open(); }
  // The worker has gone: its claimed requests fail with `cause`, and the rest wait again.
  void close_link(WorkerLink& link, const std::string& cause);

 private:
  // `may_follow` says that the event loop has no other event to handle.
  void do_pass(bool may_follow);
  // Yields the CPU to the only busy worker and then reads its result directly, with no doorbell and
  // no trip through the event loop. Returns false if that is not worthwhile now.
  bool follow(WorkerLink& link, Instant pass_began);
  void request_callback();
  void poll();
  void flush_connections();
  void trim(int rounds);
  void trim_under_pressure();
  void arm_timer();

  Pool pool_;
  Tracer tracer_;
  Core core_;
  Descriptor timer_;
  Instant timer_due_ = never;
  Timer trim_timer_;
  int trims_left_ = 0;
  bool trims_heap_ = false;
  LinkSet links_;
  std::vector<Flushable*> unflushed_;
  std::function<void()> defer_;
  const void* last_reader_ = nullptr;
  PollingPolicy polling_;
  bool is_polling_allowed_ = false;
  bool is_callback_due_ = false;  // the loop will call `on_deferred`
  bool is_deferred_ = false;      // a pass waits for that
  bool is_in_pass_ = false;
  bool needs_pass_ = false;
  Phase phase_ = Phase::serving;
  BulkJobs bulk_jobs_;  // last, so that its work has stopped before any tensor goes
};

}  // namespace pyruntime
