// Shares the event loop among connections that send in bulk, so that small requests and health
// checks are not kept waiting while it reads megabytes from every socket.
//
// A *round* is one iteration of the loop. Once bulk reads have taken 4 ms of a round, each
// connection that makes another is paused, and a few are resumed in each later round, oldest first.
// Each HTTP or gRPC listener has one ReadFairness. It does no I/O and reads no clock.
#pragma once

#include <cstddef>
#include <deque>
#include <utility>
#include <vector>

#include "base/time.h"

namespace pyruntime {

// A read of up to this many bytes never pauses a connection, and need not be reported.
inline constexpr std::size_t bulk_read_bytes = 16 << 10;

template <typename Connection>
class ReadFairness {
 public:
  // While this is true, the listener must call `end_round` at the end of each iteration.
  bool is_in_round() const { return round_ends_ != never; }

  // The loop accepts one connection in each iteration. So while more may be queued, rounds are kept
  // short by resuming nobody.
  void on_accept() { has_accepted_ = true; }

  // After a bulk read. If false, the connection must not read until `end_round` returns it.
  bool may_keep_reading(Connection connection, Instant now) {
    if (!is_in_round()) {
      round_ends_ = now + round_length;
    } else if (now > round_ends_ || !paused_.empty()) {
      paused_.push_back(std::move(connection));
      return false;
    }
    return true;
  }

  // Returns the connections that may read again.
  std::vector<Connection> end_round(Instant now) {
    const bool skips = std::exchange(has_accepted_, false) && skipped_rounds_ < max_skipped_rounds;
    skipped_rounds_ = skips ? skipped_rounds_ + 1 : 0;
    std::vector<Connection> resumed;
    for (; !skips && !paused_.empty() && resumed.size() < resumed_per_round; paused_.pop_front()) {
      resumed.push_back(std::move(paused_.front()));
    }
    round_ends_ = paused_.empty() ? never : now + round_length;
    return resumed;
  }

 private:
  static constexpr Duration round_length = std::chrono::milliseconds(4);
  static constexpr std::size_t resumed_per_round = 4;
  static constexpr int max_skipped_rounds = 64;  // in a row

  Instant round_ends_ = never;
  std::deque<Connection> paused_;
  bool has_accepted_ = false;
  int skipped_rounds_ = 0;
};

}  // namespace pyruntime
