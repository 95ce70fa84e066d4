// Counts each connection's unread responses, so that a client that does not read slows only itself.
//
// A frontend gives each request its connection's ConnectionQuota as a Throttle, and keeps an
// UnreadResponse for each response until the socket has taken it. Once a connection has 1/16 of the
// memory limit unread, schedulers set its further requests aside and run other clients' first.
#pragma once

#include "core/request.h"

namespace pyruntime {

class ConnectionQuota final : public Throttle {
 public:
  explicit ConnectionQuota(std::shared_ptr<MemoryLimiter> limiter) : limiter_(std::move(limiter)) {}

  std::size_t limit() const { return limiter_->limit / 16; }
  bool is_exceeded() const { return unread_ > limit(); }
  // A decoupled model normally blocks while its client is behind. If other clients wait for the
  // instance, it may go on sending until the connection has 1/4 of the memory limit unread.
  bool lets_stream_run_ahead() const { return unread_ <= limiter_->limit / 4; }
  // Says that others wait for an instance or a sequence slot which stays busy until this client
  // reads. The client is then dropped if it has stalled.
  void report_blocking_others() { ++reports_; }

  bool delays(std::uint64_t) override { return is_exceeded(); }
  ConnectionQuota* connection() override { return this; }

 private:
  friend class UnreadResponse;

  void add(std::size_t change) {
    if (is_exceeded()) {
      --limiter_->connections_over_quota;
      limiter_->over_quota_bytes -= unread_;
    }
    unread_ += change;
    if (is_exceeded()) {
      ++limiter_->connections_over_quota;
      limiter_->over_quota_bytes += unread_;
    }
  }

  std::shared_ptr<MemoryLimiter> limiter_;
  std::size_t unread_ = 0;
  std::uint64_t reports_ = 0;
};

// Bytes that count against both a model's quota and a connection's until this is destroyed.
class UnreadResponse {
 public:
  UnreadResponse() = default;  // has no quota, and counts nothing
  // `connection` is null for a response that waits only for the server, to be encoded say.
  UnreadResponse(std::shared_ptr<ModelQuota> model_quota,
                 std::shared_ptr<ConnectionQuota> connection, std::size_t bytes = 0)
      : reservation_(std::move(model_quota), Reservation::Kind::unread),
        connection_(std::move(connection)),
        reports_seen_(connection_ ? connection_->reports_ : 0) {
    resize(bytes);
  }
  UnreadResponse(UnreadResponse&&) noexcept = default;
  UnreadResponse& operator=(UnreadResponse&& other) noexcept {
    resize(0);
    reservation_ = std::move(other.reservation_);
    connection_ = std::move(other.connection_);
    reports_seen_ = other.reports_seen_;
    return *this;
  }
  ~UnreadResponse() { resize(0); }

  const std::shared_ptr<ModelQuota>& model_quota() const { return reservation_.model_quota(); }
  std::size_t bytes() const { return reservation_.bytes(); }

  void resize(std::size_t bytes) {
    if (connection_) connection_->add(bytes - reservation_.bytes());  // it wraps to subtract
    reservation_.resize(bytes);
  }

  // For stall detection. True if, since the last call, others have been short of the memory that
  // this holds, or the connection has been reported.
  bool has_blocked_others() {
    if (!connection_) return reservation_.has_blocked_others();
    const bool is_reported =
        std::exchange(reports_seen_, connection_->reports_) != connection_->reports_;
    // A connection over its quota also holds the memory of its delayed requests.
    return reservation_.has_blocked_others(connection_->is_exceeded()) || is_reported;
  }

 private:
  Reservation reservation_;
  std::shared_ptr<ConnectionQuota> connection_;
  std::uint64_t reports_seen_ = 0;
};

}  // namespace pyruntime
