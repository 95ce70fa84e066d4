// Shares the event loop among connections that move bytes in bulk, so that small requests and
// health checks are not kept waiting while it reads or writes megabytes.
//
// A *round* is one iteration of the loop, and has room for one slice of bytes. Once that is used,
// each connection that moves more is paused, and later rounds resume them, oldest first. Each HTTP
// or gRPC listener has one ReadFairness. It does no I/O and reads no clock.
#pragma once

#include <cstddef>
#include <deque>
#include <utility>
#include <vector>

namespace pyruntime {

// A read of up to this many bytes never pauses a connection, and need not be reported.
inline constexpr std::size_t bulk_read_bytes = 16 << 10;

// About as much as a socket moves in a tenth of a millisecond.
constexpr std::size_t bulk_slice_bytes(bool is_encrypted) {
  return is_encrypted ? 64 << 10 : 256 << 10;
}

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
  bool may_go_on(Connection connection, std::size_t bytes) {
    moved_ += bytes;
    if (moved_ < round_bytes_ && paused_.empty()) return true;
    paused_.emplace_back(std::move(connection), bytes);
    return false;
  }

  // Returns the connections that may go on: enough to fill a round, if each moves as much again.
  std::vector<Connection> end_round() {
    const bool skips = std::exchange(has_accepted_, false) && skipped_rounds_ < max_skipped_rounds;
    skipped_rounds_ = skips ? skipped_rounds_ + 1 : 0;
    moved_ = 0;
    std::vector<Connection> resumed;
    for (std::size_t expected = 0; !skips && !paused_.empty() && expected < round_bytes_;) {
      resumed.push_back(std::move(paused_.front().first));
      expected += paused_.front().second;
      paused_.pop_front();
    }
    return resumed;
  }

 private:
  static constexpr int max_skipped_rounds = 64;  // in a row

  std::size_t round_bytes_;
  std::size_t moved_ = 0;
  std::deque<std::pair<Connection, std::size_t>> paused_;
  bool has_accepted_ = false;
  int skipped_rounds_ = 0;
};

}  // namespace pyruntime
