// Counts a pipeline's executions that go on after their caller was answered, or that never had one.
// None of them is ever dropped. Instead, the GraphScheduler refuses new requests while they are too
// many (--pipeline-max-backlog) or hold too much memory.
#pragma once

#include "core/request.h"

namespace pyruntime {

class PipelineBacklog {
 public:
  struct Entry {
    std::size_t requests = 0;  // with steps running; requests with one key share an execution
    std::size_t bytes = 0;
    bool will_end = false;  // by itself, with no new request
  };

  explicit PipelineBacklog(std::shared_ptr<ModelQuota> model_quota)
      : reservation_(std::move(model_quota), Reservation::Kind::work) {}

  // Changes one execution's entry. An empty one counts for nothing.
  void set(Entry& own, Entry entry) {
    const Entry old = std::exchange(own, entry);
    requests_ += entry.requests - old.requests;
    busy_ += std::size_t{entry.will_end} - std::size_t{old.will_end};
    reservation_.resize(reservation_.bytes() + entry.bytes - old.bytes);
  }

  std::size_t requests() const { return requests_; }
  std::size_t busy() const { return busy_; }
  // The other half is for the requests that have not been answered.
  bool is_over_memory_share() const {
    return reservation_.bytes() > reservation_.model_quota()->capacity() / 2;
  }

 private:
  std::size_t requests_ = 0;
  std::size_t busy_ = 0;
  Reservation reservation_;
};

}  // namespace pyruntime
