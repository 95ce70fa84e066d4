// The data behind Prometheus's histograms and summaries of latency. Statistics holds them.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/time.h"

namespace pyruntime {

class Histogram {
 public:
  // `bounds` rise. A value counts under the first bound that it does not exceed.
  explicit Histogram(std::vector<double> bounds)
      : bounds_(std::move(bounds)), counts_(bounds_.size() + 1) {}

  void add(double value);

  const std::vector<double>& bounds() const { return bounds_; }
  // One for each bound, and then the values beyond them all.
  const std::vector<std::uint64_t>& counts() const { return counts_; }
  double sum() const { return sum_; }

 private:
  std::vector<double> bounds_;
  std::vector<std::uint64_t> counts_;
  double sum_ = 0;
};

// Quantiles of the last minute's durations, to within 1%, in constant time and bounded memory.
class QuantileWindow {
 public:
  void add(Duration time, Instant now);
  // The duration that `fraction` of them do not exceed. Nothing if there are none.
  std::optional<Duration> quantile(double fraction, Instant now) const;

 private:
  static constexpr std::int64_t slice_count = 5;
  static constexpr Duration slice_span = std::chrono::seconds(12);

  struct Slice {
    std::int64_t number = 0;  // in spans since the clock's start
    std::vector<std::uint32_t> counts;
  };
  std::array<Slice, slice_count> slices_;
};

}  // namespace pyruntime
