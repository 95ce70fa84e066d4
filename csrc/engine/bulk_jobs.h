// Runs work for the event loop on the bulk threads, and tells the loop when it is done.
#pragma once

#include <unistd.h>

#include <array>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>

#include "base/bulk_threads.h"
#include "base/status.h"
#include "ipc/doorbell.h"

namespace pyruntime {

class BulkJobs {
 public:
  // Each kind waits in a queue of its own, and the two take turns. A copy frees what decoding has
  // made, so behind a flood of decoding it would double the memory that the requests take.
  enum class Kind : std::uint8_t { coding, copy };

  BulkJobs() { configure_bulk_threads(); }
  BulkJobs(const BulkJobs&) = delete;
  BulkJobs& operator=(const BulkJobs&) = delete;
  // Waits for the work that has begun, and drops the rest. No `done` is called.
  ~BulkJobs() {
    if (getpid() != process_) return;  // a forked child has none of the threads
    std::unique_lock lock(state_->mutex);
    const auto waiting = std::exchange(state_->waiting, {});
    state_->has_finished.wait(lock, [this] { return state_->running == 0; });
    const Jobs finished = std::exchange(state_->finished, {});
    lock.unlock();
  }

  // `work` runs on a bulk thread, and `done` later on the loop, followed by a pass. Neither may
  // throw. Both are destroyed on the loop, so they may own references to the pool.
  void start(std::function<void()> work, std::function<void()> done, Kind kind = Kind::coding) {
    {
      const std::lock_guard lock(state_->mutex);
      state_->waiting[static_cast<std::size_t>(kind)].push_back({std::move(work), std::move(done)});
    }
    try {
      run_on_bulk_thread([state = state_] { state->run_one(); });
    } catch (const Error&) {
      state_->run_one();  // with no thread to be had, admitted work must still finish
    }
  }

  // The loop calls `finish` when this is readable.
  int fd() const { return state_->doorbell.fd(); }
  void finish() {
    state_->doorbell.answer();
    std::unique_lock lock(state_->mutex);
    const Jobs finished = std::exchange(state_->finished, {});
    lock.unlock();
    for (const Job& job : finished) job.done();
  }

 private:
  struct Job {
    std::function<void()> work;
    std::function<void()> done;
  };
  using Jobs = std::list<Job>;

  // The bulk threads share it, since one may come for a job after the engine has gone.
  struct State {
    void run_one() {
      std::unique_lock lock(mutex);
      if (!waiting[1 - turn].empty()) turn = 1 - turn;
      if (waiting[turn].empty()) return;
      Jobs own;
      own.splice(own.end(), waiting[turn], waiting[turn].begin());
      ++running;
      lock.unlock();
      own.front().work();
      lock.lock();
      finished.splice(finished.end(), own);
      --running;
      lock.unlock();
      has_finished.notify_one();
      doorbell.ring();
    }

    std::mutex mutex;
    std::condition_variable has_finished;
    std::array<Jobs, 2> waiting;  // by kind
    std::size_t turn = 0;         // the kind that ran last
    Jobs finished;
    std::size_t running = 0;
    Doorbell doorbell{Doorbell::Kind::polled};
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
  pid_t process_ = getpid();
};

}  // namespace pyruntime
