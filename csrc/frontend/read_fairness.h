// Shares the event loop among connections that move bytes in bulk, so that small requests and
// health checks are not kept waiting while it reads or writes megabytes.
//
// A *round* is one iteration of the loop, and has room for one slice of bytes. Once that is used,
// each connection that moves more is paused, and later rounds resume them, oldest first. One that
// has waited long is resumed even if the round has no room. Each HTTP or gRPC listener has one
// ReadFairness. It does no I/O and reads no clock.
#pragma once

#include <cstddef>
#include <deque>
#include <utility>
#include <vector>

#include "base/time.h"

namespace pyruntime {

// A read of up to this many bytes never pauses a connection, and need not be reported.
inline constexpr std::size_t bulk_read_bytes = 16 << 10;

// About as much as a socket moves in a tenth of a millisecond.
constexpr std::size_t bulk_slice_bytes(bool is_encrypted) {
  return is_encrypted ? 64 << 10 : 256 << 10;
}

// Well under the second in which a client must make progress (frontend/stall_detector.h), so that
// none is taken for stalled because it had to wait for its turn.
inline constexpr Duration max_bulk_pause = std::chrono::milliseconds(250);

template <typename Connection>
class ReadFairness {
 public:
  explicit ReadFairness(bool is_encrypted) : round_bytes_(bulk_slice_bytes(is_encrypted)) {}

  // While this is true, the listener must call `end_round` at the end of each iteration.
  bool is_in_round() const { return moved_ != 0 || !paused_.empty(); }

  // The loop accepts one connection in each iteration. So while more may be queued, rounds are kept
  // short by resuming nobody.
  void on_accept() { has_accepted_ = true; }

  // After a bulk read or write. If false, the connection must wait until `end_round` returns it.
  bool may_go_on(Connection connection, std::size_t bytes, Instant now) {
    moved_ += bytes;
    if (moved_ < round_bytes_ && paused_.empty()) return true;
    paused_.push_back({std::move(connection), bytes, now + max_bulk_pause});
    return false;
  }

  // Returns the connections that may go on: enough to fill a round, if each moves as much again.
  std::vector<Connection> end_round(Instant now) {
    const bool skips = std::exchange(has_accepted_, false) && skipped_rounds_ < max_skipped_rounds;
    skipped_rounds_ = skips ? skipped_rounds_ + 1 : 0;
    moved_ = 0;
    std::vector<Connection> resumed;
    for (std::size_t expected = 0; !paused_.empty(); paused_.pop_front()) {
      Paused& oldest = paused_.front();
      const bool has_room = !skips && expected < round_bytes_;
      if (!has_room && now < oldest.due) break;
      resumed.push_back(std::move(oldest.connection));
      expected += oldest.bytes;
    }
    return resumed;
  }

 private:
  struct Paused {
    Connection connection;
    std::size_t bytes;  // that it moved last
    Instant due;
  };

  static constexpr int max_skipped_rounds = 64;  // in a row

  std::size_t round_bytes_;
  std::size_t moved_ = 0;
  std::deque<Paused> paused_;
  bool has_accepted_ = false;
  int skipped_rounds_ = 0;
};

}  // namespace pyruntime
