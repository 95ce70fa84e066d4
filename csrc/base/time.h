// The types for times and durations, and arithmetic on them that cannot overflow.
#pragma once

#include <chrono>

namespace pyruntime {

using Duration = std::chrono::nanoseconds;
using Instant = std::chrono::steady_clock::time_point;

inline constexpr Instant never = Instant::max();

// `wait` after `start`, or `never` if that is beyond the clock's range.
constexpr Instant after(Instant start, Duration wait) {
  return wait >= never - start ? never : start + wait;
}

// Configs and requests give microseconds as 64 unsigned bits, more than a Duration holds.
constexpr Duration microseconds(std::uint64_t count) {
  constexpr auto most = static_cast<std::uint64_t>(Duration::max().count() / 1000);
  return count > most ? Duration::max() : Duration(static_cast<std::int64_t>(count) * 1000);
}

}  // namespace pyruntime
