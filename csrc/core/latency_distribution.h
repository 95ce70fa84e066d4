// The data behind Prometheus's histograms and summaries of latency. Statistics holds them.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <optional>
#include <vector>

#include "base/time.h"

namespace pyruntime {

struct Histogram {
  explicit Histogram(std::vector<double> rising) : bounds(std::move(rising)) {}

  // A value counts under the first bound that it does not exceed.
  void add(double value) {
    ++counts[static_cast<std::size_t>(std::ranges::lower_bound(bounds, value) - bounds.begin())];
    sum += value;
  }

  std::vector<double> bounds;
  // One for each bound, and then the values beyond them all.
  std::vector<std::uint64_t> counts = std::vector<std::uint64_t>(bounds.size() + 1);
  double sum = 0;
};

// Quantiles of the last minute's durations, to within 1%, in constant time and bounded memory.
class QuantileWindow {
 public:
  void add(Duration time, Instant now) {
    const std::int64_t number = now.time_since_epoch() / slice_span;
    Slice& slice = slices_[static_cast<std::size_t>(number % slice_count)];
    if (slice.number != number) {
      slice.number = number;
      slice.counts.clear();
    }
    const std::size_t bin = bin_of(time);
    if (bin >= slice.counts.size()) slice.counts.resize(bin + 1);
    ++slice.counts[bin];
  }

  // The duration that `fraction` of them do not exceed. Nothing if there are none.
  std::optional<Duration> quantile(double fraction, Instant now) const {
    std::vector<std::uint64_t> counts;
    for (const Slice& slice : slices_) {
      if (now.time_since_epoch() / slice_span - slice.number >= slice_count) continue;
      counts.resize(std::max(counts.size(), slice.counts.size()));
      for (std::size_t bin = 0; bin < slice.counts.size(); ++bin) counts[bin] += slice.counts[bin];
    }
    if (counts.empty()) return std::nullopt;
    std::partial_sum(counts.begin(), counts.end(), counts.begin());
    const auto rank = static_cast<std::uint64_t>(std::ceil(fraction * double(counts.back())));
    const auto found =
        std::ranges::lower_bound(counts, std::clamp<std::uint64_t>(rank, 1, counts.back()));
    return middle_of(static_cast<std::size_t>(found - counts.begin()));
  }

 private:
  static constexpr std::int64_t slice_count = 5;
  static constexpr Duration slice_span = std::chrono::seconds(12);
  // A bin is a duration's leading bits and their position, like a small floating-point number.
  static constexpr std::uint64_t bins_per_doubling = 64;

  struct Slice {
    std::int64_t number = 0;  // in spans since the clock's start
    std::vector<std::uint32_t> counts;
  };
  static std::size_t bin_of(Duration time) {
    const auto ns = static_cast<std::uint64_t>(std::max(time, Duration{}).count());
    const auto shift = static_cast<std::uint64_t>(std::bit_width(ns / (2 * bins_per_doubling)));
    return (shift * bins_per_doubling) + (ns >> shift);
  }

  static Duration middle_of(std::size_t bin) {
    const std::uint64_t shift = std::max<std::uint64_t>(bin / bins_per_doubling, 1) - 1;
    const std::uint64_t least = (bin - (shift * bins_per_doubling)) << shift;
    return Duration(static_cast<std::int64_t>(least + ((std::uint64_t{1} << shift) / 2)));
  }

  std::array<Slice, slice_count> slices_;
};

}  // namespace pyruntime
