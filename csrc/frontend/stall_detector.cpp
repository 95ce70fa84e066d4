#include "frontend/stall_detector.h"

#include <algorithm>
#include <utility>

namespace pyruntime {

StallVerdict StallDetector::check(Instant now, ClientWait wait, std::int64_t bytes_moved,
                                  bool blocks_others) {
  const Instant previous = std::exchange(checked_at_, wait == ClientWait::none ? never : now);
  const std::int64_t progress = bytes_moved - std::exchange(bytes_moved_, bytes_moved);
  if (wait == ClientWait::none || previous == never) {
    slow_seconds_ = silent_seconds_ = 0;
    return StallVerdict::keep;
  }
  // A late check means that the server was busy, which must not count against the client.
  const auto elapsed = static_cast<std::int32_t>(
      std::min(std::chrono::round<std::chrono::seconds>(now - previous), check_period(wait))
          .count());
  const std::int64_t min_progress = wait == ClientWait::read_message ? 1 : 16 << 10;
  slow_seconds_ = progress < min_progress ? slow_seconds_ + elapsed : 0;
  silent_seconds_ = progress == 0 ? silent_seconds_ + elapsed : 0;

  const std::int32_t max_slow_seconds = wait == ClientWait::read ? 1 : 3;
  if (blocks_others && slow_seconds_ >= max_slow_seconds) return StallVerdict::stalled;
  if (wait == ClientWait::send && silent_seconds_ >= 60) return StallVerdict::silent;
  return StallVerdict::keep;
}

}  // namespace pyruntime
