// What a scheduler needs of a model instance. A channel stands behind it, or a simulation.
#pragma once

#include <span>
#include <vector>

#include "core/model.h"

namespace pyruntime {

using JobId = std::uint64_t;  // never zero

// The most jobs that one worker is offered at a time.
inline constexpr std::size_t max_jobs_per_worker = 32;

class Worker {
 public:
  // The worker claims its jobs, and answers them, in the order offered.
  virtual void offer(JobId job, std::span<Call* const> calls) = 0;
  // Takes back a job and returns true, unless the worker has claimed it.
  virtual bool revoke(JobId job) = 0;

 protected:
  ~Worker() = default;
};

struct JobResult {
  JobId job = 0;
  Instant started{};
  Timing timing{};
  std::uint64_t copied_bytes = 0;
  std::vector<Response> responses{};  // one for each call, in order
};

}  // namespace pyruntime
