// Unread answers, counted by connection, so that a client that does not read slows only itself.
#pragma once

#include "core/memory_limiter.h"
#include "core/throttle.h"

namespace pyruntime {

// While its client is behind, it holds that client's calls.
class ConnectionQuota final : public Throttle {
 public:
  explicit ConnectionQuota(std::shared_ptr<MemoryLimiter> memory_limiter)
      : memory_limiter_(std::move(memory_limiter)) {}

  // The most that may wait before further calls do.
  std::size_t bytes() const { return memory_limiter_->limit / 16; }
  bool is_behind() const { return unread_ > bytes(); }
  // Whether a sender may run further ahead of it, so as to free its instance for others.
  bool takes_more_of_stream() const { return unread_ <= memory_limiter_->limit / 4; }
  // Others wait for this client to read, so it is dropped if it has stalled.
  void report_in_the_way() { ++reports_; }

  bool holds(std::uint64_t) override { return is_behind(); }
  ConnectionQuota* connection() override { return this; }

 private:
  friend class UnreadAnswer;

  void add(std::size_t change) {
    if (is_behind()) {
      --memory_limiter_->connections_behind;
      memory_limiter_->bytes_behind -= unread_;
    }
    unread_ += change;
    if (is_behind()) {
      ++memory_limiter_->connections_behind;
      memory_limiter_->bytes_behind += unread_;
    }
  }

  std::shared_ptr<MemoryLimiter> memory_limiter_;
  std::size_t unread_ = 0;
  std::uint64_t reports_ = 0;
};

// Bytes that count against a model's allowance and a connection's quota for as long as this lives.
class UnreadAnswer {
 public:
  UnreadAnswer() = default;  // counts nowhere
  // `connection` is null while the answer waits only for the server.
  UnreadAnswer(std::shared_ptr<ModelQuota> model_quota, std::shared_ptr<ConnectionQuota> connection,
               std::size_t bytes = 0)
      : reservation_(std::move(model_quota), Reservation::Kind::unread),
        connection_(std::move(connection)),
        reports_(connection_ ? connection_->reports_ : 0) {
    resize(bytes);
  }
  UnreadAnswer(UnreadAnswer&&) noexcept = default;
  UnreadAnswer& operator=(UnreadAnswer&& other) noexcept {
    resize(0);
    reservation_ = std::move(other.reservation_);
    connection_ = std::move(other.connection_);
    reports_ = other.reports_;
    return *this;
  }
  ~UnreadAnswer() { resize(0); }

  const std::shared_ptr<ModelQuota>& model_quota() const { return reservation_.model_quota(); }
  std::size_t bytes() const { return reservation_.bytes(); }

  void resize(std::size_t bytes) {
    if (connection_) connection_->add(bytes - reservation_.bytes());  // it wraps to subtract
    reservation_.resize(bytes);
  }

  // For a client that has stalled: whether anyone has gone short for it since this was last asked.
  bool is_in_the_way() {
    if (!connection_) return reservation_.is_in_the_way();
    const bool is_reported =
        std::exchange(reports_, connection_->reports_) != connection_->reports_;
    // The requests of one that is behind hold room as well.
    return reservation_.is_in_the_way(connection_->is_behind()) || is_reported;
  }

 private:
  Reservation reservation_;
  std::shared_ptr<ConnectionQuota> connection_;
  std::uint64_t reports_ = 0;
};

}  // namespace pyruntime
