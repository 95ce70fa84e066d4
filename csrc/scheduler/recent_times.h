// The last few durations of something, from which load shedding estimates the next one.
#pragma once

#include <algorithm>
#include <array>

#include "base/time.h"

namespace pyruntime {

// Times that have not been seen yet count as zero. So neither a slow first one nor an outlier
// raises an estimate.
class RecentTimes {
 public:
  void add(Duration time) { times_[added_++ % times_.size()] = time; }

  Duration least() const { return std::ranges::min(times_); }
  Duration median() const {
    auto sorted = times_;
    const auto middle = sorted.begin() + (sorted.size() - 1) / 2;
    std::ranges::nth_element(sorted, middle);
    return *middle;
  }

 private:
  std::array<Duration, 8> times_{};
  std::size_t added_ = 0;
};

}  // namespace pyruntime
