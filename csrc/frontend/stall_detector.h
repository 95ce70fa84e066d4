// Decides when a client that has stopped sending or reading is dropped, for every transport.
//
// While the server waits for a client, the transport calls `check` once in each `check_period`, and
// acts on the verdict. HTTP has a detector for each direction of a connection, and gRPC one for
// each call. This class does no I/O and reads no clock.
//
// A slow client is dropped only while it blocks others: it holds memory that they are short of, or
// keeps an instance or a sequence slot that they wait for. An idle connection is never dropped.
#pragma once

#include <cstdint>

#include "base/time.h"

namespace pyruntime {

// What the server is waiting for a client to do, and when that client counts as stalled.
enum class ClientWait : std::uint8_t {
  none,
  send,          // the rest of a request: under 16 KiB in each of 3 seconds running
  read,          // a response: under 16 KiB in 1 second
  read_message,  // likewise, where only whole messages can be seen to leave: none in 3 seconds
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
  StallVerdict check(Instant now, ClientWait wait, std::int64_t bytes_moved, bool blocks_others);

  // For the message that goes with `stalled`.
  std::int32_t slow_seconds() const { return slow_seconds_; }

 private:
  Instant checked_at_ = never;  // `never` unless the last check found the server waiting
  std::int64_t bytes_moved_ = 0;
  std::int32_t slow_seconds_ = 0;
  std::int32_t silent_seconds_ = 0;
};

}  // namespace pyruntime
