#include "engine/engine.h"

#include <malloc.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <charconv>

#include "base/text.h"

namespace pyruntime {
namespace {

constexpr const char* still_starting = "the server is still loading its models; try again";

// Warm memory goes back to the system within two of these after its last use.
constexpr Duration trim_period = std::chrono::seconds(3);
// A pass stops following batches after this long, so that sockets get their share of the loop.
constexpr Duration max_follow_time = std::chrono::microseconds(250);

}  // namespace

Engine::Engine(std::size_t pool_bytes, Core::Warn warn)
    : pool_(pool_bytes),
      core_(std::move(warn)),
      // Queue delays are in microseconds, finer than the event loop's timers.
      timer_(
          checked(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "timerfd_create")),
      links_(core_, pool_) {}

std::shared_ptr<Model> Engine::find(std::string_view name, std::string_view version,
                                    const Context& context) {
  // Even for a model that has loaded, since those that it calls or feeds may not have.
  if (phase_ == Phase::starting) throw Error(Code::unavailable, still_starting);
  std::shared_ptr<Model> model = look_up(name, version, context);
  if (phase_ == Phase::stopping && context.sequence_start && model->is_stateful()) {
    // The requests after a refused START must not continue an earlier sequence with the same id.
    core_.abandon(*model, context.sequence_id);
    throw Error(Code::unavailable,
                text("the server is stopping, so model '", name, "' begins no new sequence"));
  }
  return model;
}

std::shared_ptr<Model> Engine::look_up(std::string_view name, std::string_view version,
                                       const Context& context) const {
  std::int64_t number = latest_version;
  if (!version.empty()) {
    const auto [end, error] = std::from_chars(version.begin(), version.end(), number);
    if (error != std::errc() || end != version.end() || number < 0) {
      throw Error(Code::invalid_argument, text("invalid model version specified: '", version,
                                               "'; a version is a number, 0 or more"));
    }
  }
  if (auto model = core_.registry().find(name, number, context)) return model;
  if (phase_ == Phase::starting) throw Error(Code::unavailable, still_starting);
  const Status why = core_.registry().absence(name);
  throw Error(why.code, text("Request for unknown model: '", name, "' ",
                             version.empty() ? "" : text("version ", version, " "), why.message));
}

CallId Engine::submit(std::shared_ptr<Model> model, Request request, Caller& caller,
                      std::uint64_t tag, Instant deadline) {
  core_.set_time(now());
  polling_.on_request(core_.now());
  return core_.submit(std::move(model), std::move(request), caller, tag, deadline);
}

void Engine::withdraw(Flushable& connection) {
  if (std::exchange(connection.is_flush_due_, false)) std::erase(unflushed_, &connection);
}

void Engine::run_pass() {
  trims_left_ = 2;
  do_pass(false);
}

void Engine::run_pass_soon(const void* reader) {
  if (is_in_pass_ || !defer_) return run_pass();
  const bool is_alone = std::exchange(last_reader_, reader) == reader && reader != nullptr;
  trims_left_ = 2;
  if (is_alone && !is_deferred_) return do_pass(true);
  is_deferred_ = true;
  request_callback();
}

void Engine::request_callback() {
  if (defer_ && !std::exchange(is_callback_due_, true)) defer_();
}

void Engine::on_deferred() {
  is_callback_due_ = false;
  if (std::exchange(is_deferred_, false)) return do_pass(true);
  poll();
}

// A loop that has a callback to run looks at its sockets without sleeping.
void Engine::poll() {
  const Instant left = now();
  if (!polling_.expects_request(left)) return;
  sched_yield();
  polling_.on_polled(left, now());
  request_callback();
}

void Engine::do_pass(bool may_follow) {
  needs_pass_ = true;
  if (std::exchange(is_in_pass_, true)) return;
  const struct End {
    bool& flag;
    ~End() { flag = false; }
  } end{is_in_pass_};

  core_.set_time(now());
  const Instant began = core_.now();
  while (std::exchange(needs_pass_, false)) {
    core_.run_until_idle();
    trim_under_pressure();
    // A handoff gives our CPU away, so it comes last. Otherwise the workers should start first.
    WorkerLink* const sole = links_.sole_busy_link();
    if (sole == nullptr) links_.flush();
    flush_connections();
    if (sole != nullptr && !needs_pass_) {
      needs_pass_ = may_follow && follow(*sole, began);
      if (!needs_pass_) links_.flush(sole);
    }
    if (needs_pass_) core_.set_time(now());
  }
  if (trims_left_ != 0 && !trim_timer_.is_set()) {
    trim_timer_.set(core_.timers(), core_.now() + trim_period, [this] {
      --trims_left_;
      trim(1);
    });
  }
  arm_timer();
  if (is_polling_allowed_ && core_.open_calls() == 0) {
    const Instant ended = now();
    polling_.on_idle(ended);
    if (polling_.expects_request(ended)) request_callback();
  }
}

bool Engine::follow(WorkerLink& link, Instant pass_began) {
  if (!link.is_worth_following()) return false;
  const Instant left = now();
  if (!polling_.may_poll(left) || left - pass_began > max_follow_time) return false;
  link.follow(is_polling_allowed_ ? pass_began + max_follow_time : left);
  core_.set_time(now());  // first, or the batch would seem to have taken no time
  link.receive();
  polling_.on_polled(left, core_.now());
  return true;
}

// One at a time, because a flush may close connections and so withdraw them.
void Engine::flush_connections() {
  while (!unflushed_.empty()) {
    Flushable* connection = unflushed_.back();
    unflushed_.pop_back();
    connection->is_flush_due_ = false;
    connection->flush();
  }
}

void Engine::trim(int rounds) {
  for (; rounds != 0; --rounds) {
    pool_.trim();
    links_.trim();
  }
  if (trims_heap_) malloc_trim(0);
}

// Each arena, and the heap, keeps what it has freed for reuse. A flood of requests passes through
// several of them, and without this each would come to hold as much as the memory limit.
void Engine::trim_under_pressure() {
  MemoryLimiter& limiter = *core_.memory_limiter();
  if (limiter.added < limiter.limit / 16) return;
  limiter.added = 0;
  const std::size_t peak = std::exchange(limiter.peak, limiter.bytes);
  if (peak >= limiter.limit / 8 * 3) trim(2);  // two release all: see `Allocator::trim`
}

// A timer set too early is left alone: one idle wake-up costs less than a system call per request.
void Engine::arm_timer() {
  const Instant due = core_.timers().next_due();
  if (due >= timer_due_) return;
  timer_due_ = due;
  const std::int64_t ns = Duration(due.time_since_epoch()).count();
  const itimerspec when{.it_interval = {}, .it_value = {ns / 1'000'000'000, ns % 1'000'000'000}};
  checked(timerfd_settime(timer_.get(), TFD_TIMER_ABSTIME, &when, nullptr), "timerfd_settime");
}

void Engine::on_doorbell() {
  core_.set_time(now());
  links_.receive();
  trims_left_ = 2;
  do_pass(!is_deferred_);
}

void Engine::on_timer() {
  std::uint64_t expirations = 0;
  if (read(timer_.get(), &expirations, sizeof expirations) > 0) timer_due_ = never;
  do_pass(false);
}

void Engine::close_link(WorkerLink& link, const std::string& cause) {
  core_.set_time(now());
  links_.close(link, cause);
  run_pass();
}

}  // namespace pyruntime
