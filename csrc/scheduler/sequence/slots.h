// Allocates one instance's slots to sequences. The lowest free slot is given out first, so that
// batches need few fillers.
#pragma once

#include <cstdint>
#include <queue>

#include "base/status.h"

namespace pyruntime {

class Slots {
 public:
  explicit Slots(std::uint32_t count) : count_(count) {}

  std::size_t taken() const { return used_ - freed_.size(); }
  bool has_free() const { return taken() < count_; }

  std::uint32_t take() {
    invariant(has_free());
    if (freed_.empty()) return used_++;
    const std::uint32_t slot = freed_.top();
    freed_.pop();
    return slot;
  }

  void free(std::uint32_t slot) {
    invariant(slot < used_ && taken() != 0);
    freed_.push(slot);
  }

 private:
  std::uint32_t count_;
  std::uint32_t used_ = 0;  // those from here on have never been taken
  std::priority_queue<std::uint32_t, std::vector<std::uint32_t>, std::greater<>> freed_;
};

}  // namespace pyruntime
