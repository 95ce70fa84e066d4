// Decides when a client that has stopped sending or reading is dropped, for every transport.
//
// While the server waits for a client, the transport calls `check` once in each `check_period`, and
// acts on the verdict. HTTP has a detector for each direction of a connection, and gRPC one for
// each call. This class does no I/O and reads no clock.
//
// A slow client is dropped only while it blocks others: it holds memory that they are short of, or
// keeps an instance or a sequence slot that they wait for. An idle connection is never dropped.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "base/time.h"

namespace pyruntime {

// What the server is waiting for a client to do, and when that client counts as stalled.
enum class ClientWait : std::uint8_t {
  none,
  send,          // the rest of a request: under 16 KiB in each of 3 seconds running
  read,          // a response: under 16 KiB in 1 second
  read_message,  // on grpcio, which reports only finished writes: no message in 3 seconds
};

enum class StallVerdict : std::uint8_t {
  keep,
  stalled,  // it has stalled, and blocks others
  silent,   // it has sent nothing more of its request for 60 seconds, and may block nobody
};

class StallDetector {
 public:
  static constexpr std::chrono::seconds check_period(ClientWait wait) {
    return std::chrono::seconds(wait == ClientWait::read_message ? 3 : 1);
  }

  // `bytes_moved` is a running total, of which only the increase matters. `blocks_others` is about
  // the time since the last check. The first check of a wait only starts the clock.
  StallVerdict check(Instant now, ClientWait wait, std::int64_t bytes_moved, bool blocks_others) {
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

  // For the message that goes with `stalled`.
  std::int32_t slow_seconds() const { return slow_seconds_; }

 private:
  Instant checked_at_ = never;  // `never` unless the last check found the server waiting
  std::int64_t bytes_moved_ = 0;
  std::int32_t slow_seconds_ = 0;
  std::int32_t silent_seconds_ = 0;
};

}  // namespace pyruntime
