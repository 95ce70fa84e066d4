// Unread answers, counted by connection, so that a client that does not read slows only itself.
#pragma once

#include "core/budget.h"
#include "core/throttle.h"

namespace pyruntime {

// While its client is behind, it holds that client's calls.
class ConnectionQuota final : public Throttle {
 public:
  explicit ConnectionQuota(std::shared_ptr<Budget> budget) : budget_(std::move(budget)) {}

  // The most that may wait before further calls do.
  std::size_t bytes() const { return budget_->limit / 16; }
  bool is_behind() const { return unread_ > bytes(); }
  // Whether a sender may run further ahead of it, so as to free its instance for others.
  bool takes_more_of_stream() const { return unread_ <= budget_->limit / 4; }
  // Others wait for this client to read, so it is dropped if it has stalled.
  void report_in_the_way() { ++reports_; }

  bool holds(std::uint64_t) override { return is_behind(); }
  ConnectionQuota* connection() override { return this; }

 private:
  friend class UnreadAnswer;

  void add(std::size_t change) {
    if (is_behind()) {
      --budget_->connections_behind;
      budget_->bytes_behind -= unread_;
    }
    unread_ += change;
    if (is_behind()) {
      ++budget_->connections_behind;
      budget_->bytes_behind += unread_;
    }
  }

  std::shared_ptr<Budget> budget_;
  std::size_t unread_ = 0;
  std::uint64_t reports_ = 0;
};

// Bytes that count against a model's allowance and a connection's quota for as long as this lives.
class UnreadAnswer {
 public:
  UnreadAnswer() = default;  // counts nowhere
  // `connection` is null while the answer waits only for the server.
  UnreadAnswer(std::shared_ptr<Allowance> allowance, std::shared_ptr<ConnectionQuota> connection,
               std::size_t bytes = 0)
      : charge_(std::move(allowance), Charge::Kind::unread),
        connection_(std::move(connection)),
        reports_(connection_ ? connection_->reports_ : 0) {
    resize(bytes);
  }
  UnreadAnswer(UnreadAnswer&&) noexcept = default;
  UnreadAnswer& operator=(UnreadAnswer&& other) noexcept {
    resize(0);
    charge_ = std::move(other.charge_);
    connection_ = std::move(other.connection_);
    reports_ = other.reports_;
    return *this;
  }
  ~UnreadAnswer() { resize(0); }

  const std::shared_ptr<Allowance>& allowance() const { return charge_.allowance(); }
  std::size_t bytes() const { return charge_.bytes(); }

  void resize(std::size_t bytes) {
    if (connection_) connection_->add(bytes - charge_.bytes());  // it wraps to subtract
    charge_.resize(bytes);
  }

  // For a client that has stalled: whether anyone has gone short for it since this was last asked.
  bool is_in_the_way() {
    if (!connection_) return charge_.is_in_the_way();
    const bool is_reported =
        std::exchange(reports_, connection_->reports_) != connection_->reports_;
    // The requests of one that is behind hold room as well.
    return charge_.is_in_the_way(connection_->is_behind()) || is_reported;
  }

 private:
  Charge charge_;
  std::shared_ptr<ConnectionQuota> connection_;
  std::uint64_t reports_ = 0;
};

}  // namespace pyruntime
