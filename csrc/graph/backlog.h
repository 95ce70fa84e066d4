// The runs of a graph that no caller waits for. None is ever given up: while they are too many, or
// hold too much, new requests are refused.
#pragma once

#include <unordered_map>
#include <utility>

#include "core/request.h"

namespace pyruntime {

class Backlog {
 public:
  struct Entry {
    std::size_t requests = 0;  // whose steps are under way; those of one key share a run
    std::size_t bytes = 0;
    bool will_end = false;  // by itself, with no new request
  };

  explicit Backlog(std::shared_ptr<ModelQuota> model_quota)
      : reservation_(std::move(model_quota), Reservation::Kind::work) {}

  void set(CallId run, Entry entry) {
    const Entry old = std::exchange(entries_[run], entry);
    requests_ += entry.requests - old.requests;
    busy_ += std::size_t{entry.will_end} - std::size_t{old.will_end};
    reservation_.resize(reservation_.bytes() + entry.bytes - old.bytes);
  }
  void remove(CallId run) {
    if (!contains(run)) return;
    set(run, {});
    entries_.erase(run);
  }
  bool contains(CallId run) const { return entries_.contains(run); }

  std::size_t requests() const { return requests_; }
  std::size_t busy() const { return busy_; }
  // The other half is for the requests that have not been answered.
  bool holds_too_much() const {
    return reservation_.bytes() > reservation_.model_quota()->room() / 2;
  }

 private:
  std::unordered_map<CallId, Entry> entries_;
  std::size_t requests_ = 0;
  std::size_t busy_ = 0;
  Reservation reservation_;
};

}  // namespace pyruntime
