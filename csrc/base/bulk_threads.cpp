#include "base/bulk_threads.h"

#include <pthread.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "base/status.h"
#include "base/text.h"

namespace pyruntime {
namespace {

constexpr std::chrono::seconds max_idle_time{10};
// Beyond one for each core, so that a short job need not wait for long ones to end.
constexpr std::size_t spare_threads = 4;
// For one `in_parallel`. More would take longer to wake than they save.
constexpr std::size_t max_helpers = 7;

// `struct sched_attr` of sched_setattr(2), which glibc declares only since 2.41.
struct SchedulingAttributes {
  std::uint32_t size = sizeof(SchedulingAttributes);
  std::uint32_t policy = SCHED_BATCH;
  std::uint64_t flags = 0;
  std::int32_t nice = 0;
  std::uint32_t priority = 0;
  std::uint64_t slice_ns = 0;
  std::uint64_t deadline_ns = 0;
  std::uint64_t period_ns = 0;
};

// Where and how bulk threads run. It is made from the calling thread's own settings.
//
// A SCHED_BATCH thread preempts nobody when it wakes. Since Linux 6.12, a thread that wakes
// preempts one with a longer slice, unless it has had more than its share, which the nice value
// makes rare. That still leaves a quarter of a contended core, where SCHED_IDLE would leave 0.3%.
class ThreadSettings {
 public:
  ThreadSettings() : nice_(std::min(getpriority(PRIO_PROCESS, 0) + 5, 19)) {
    if (sched_getaffinity(0, sizeof cores_, &cores_) != 0) CPU_ZERO(&cores_);
  }

  std::size_t cores() const { return static_cast<std::size_t>(std::max(CPU_COUNT(&cores_), 1)); }

  // A sandbox may refuse any of this, and the thread then works as it is.
  void apply() const {
    pthread_setname_np(pthread_self(), "pyruntime-bulk");
    sched_setaffinity(0, sizeof cores_, &cores_);
    const SchedulingAttributes attributes{.nice = nice_, .slice_ns = 10'000'000};
    if (syscall(SYS_sched_setattr, 0, &attributes, 0) != 0) setpriority(PRIO_PROCESS, 0, nice_);
  }

 private:
  cpu_set_t cores_{};
  int nice_;
};

class BulkThreads {
 public:
  // It is never destroyed, because its threads may outlive `main`.
  static BulkThreads& instance() {
    static BulkThreads* current = [] {
      pthread_atfork(nullptr, nullptr, [] { current = new BulkThreads; });
      return new BulkThreads;
    }();
    return *current;
  }

  void configure() {
    const std::lock_guard lock(mutex_);
    settings_ = {};
  }

  void run(std::function<void()> work) {
    {
      const std::lock_guard lock(mutex_);
      if (threads_ <= unfinished_ && threads_ < settings_.cores() + spare_threads) add_thread();
      queue_.push_back(std::move(work));
      ++unfinished_;
    }
    has_work_.notify_one();
  }

  // Besides the calling thread's.
  std::size_t spare_cores() {
    const std::lock_guard lock(mutex_);
    const std::size_t taken = unfinished_ + (is_bulk_thread ? 0 : 1);
    return settings_.cores() - std::min(taken, settings_.cores());
  }

 private:
  void add_thread() {
    // The thread inherits this mask, so signals go to the threads that expect them.
    sigset_t all;
    sigset_t original;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &original);
    std::error_code failure;
    try {
      std::thread(&BulkThreads::serve, this, settings_).detach();
      ++threads_;
    } catch (const std::system_error& error) {
      failure = error.code();
    }
    pthread_sigmask(SIG_SETMASK, &original, nullptr);
    if (threads_ != 0) return;
    throw Error(Code::unavailable, text("the server cannot start a thread: ", failure.message()));
  }

  void serve(const ThreadSettings& settings) {
    is_bulk_thread = true;
    settings.apply();
    std::unique_lock lock(mutex_);
    while (has_work_.wait_for(lock, max_idle_time, [this] { return !queue_.empty(); })) {
      std::function<void()> work = std::move(queue_.front());
      queue_.pop_front();
      lock.unlock();
      work();
      work = nullptr;
      lock.lock();
      --unfinished_;
    }
    --threads_;
  }

  static inline thread_local bool is_bulk_thread = false;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<std::function<void()>> queue_;
  std::size_t unfinished_ = 0;  // jobs that are queued or running
  std::size_t threads_ = 0;
  ThreadSettings settings_;
};

// The state of one `in_parallel`. A helper that comes late finds no piece left, and nobody waits
// for it.
class Pieces {
 public:
  Pieces(std::size_t count, const std::function<void(std::size_t)>& piece)
      : count_(count), piece_(piece) {}

  void work() {
    for (std::size_t index = next_++; index < count_; index = next_++) {
      try {
        piece_(index);
      } catch (...) {
        if (!has_failed_.exchange(true)) failure_ = std::current_exception();
      }
      if (++finished_ == count_) finished_.notify_one();
    }
  }

  void wait() {
    for (std::size_t seen = finished_; seen != count_; seen = finished_) finished_.wait(seen);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  std::size_t count_;
  const std::function<void(std::size_t)>& piece_;
  std::atomic<std::size_t> next_ = 0;
  std::atomic<std::size_t> finished_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
};

}  // namespace

void configure_bulk_threads() { BulkThreads::instance().configure(); }

void run_on_bulk_thread(std::function<void()> work) {
  BulkThreads::instance().run(std::move(work));
}

void in_parallel(std::size_t count, const std::function<void(std::size_t)>& piece) {
  if (count == 0) return;
  BulkThreads& threads = BulkThreads::instance();
  const auto pieces = std::make_shared<Pieces>(count, piece);
  try {
    const std::size_t helpers = std::min({count - 1, threads.spare_cores(), max_helpers});
    for (std::size_t i = 0; i < helpers; ++i) threads.run([pieces] { pieces->work(); });
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): this thread does their share
  }
  pieces->work();
  pieces->wait();
}

}  // namespace pyruntime
