// The bound on the bytes that wait in the server, and each model's part of it.
//
// A model may fill seven eighths of what the others leave, so a flood at one model, or at several,
// always leaves room for the rest. Only a new request is ever refused. What admitted work goes on
// to need is counted without asking, and keeps newcomers out. Unread answers never take all of a
// model's room, though, and core/connection_quota.h counts them by connection too.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <memory>
#include <string_view>
#include <utility>

#include "base/status.h"

namespace pyruntime {

// What a request takes besides its tensors: its call, its stream, and their records.
inline constexpr std::size_t request_overhead_bytes = 4096;

struct MemoryLimiter {
  std::size_t limit = std::numeric_limits<std::size_t>::max() / 2;
  std::size_t bytes = 0;
  // Without what a model holds past the most that it could be admitted. So one huge request, or
  // answer, shuts out only its own model's clients.
  std::size_t pressure = 0;
  std::size_t paced_by_clients = 0;
  std::uint64_t strain = 0;  // rises whenever room is short
  std::size_t connections_behind = 0;
  std::size_t bytes_behind = 0;  // their unread answers
  // Since the engine last cleared them: the most that has waited, and all that has been added.
  std::size_t peak = 0;
  std::size_t added = 0;

  bool clients_hold_much() const { return paced_by_clients > limit / 8; }
};

// One model's part of the budget. It may outlive the model, and the core.
class ModelQuota {
 public:
  explicit ModelQuota(std::shared_ptr<MemoryLimiter> memory_limiter)
      : memory_limiter_(std::move(memory_limiter)) {}

  std::size_t bytes() const { return bytes_; }
  std::uint64_t refusals() const { return refusals_; }
  // What the model may hold, while the others hold what they do.
  std::size_t room() const { return most_of(left_by_others()); }
  // The part of that which its unread answers leave.
  std::size_t room_for_work() const { return room() - unread_within(room()); }

  // Whether its unread answers fill it, so that the model should make no more for now.
  // Never while their clients could keep them for good, or for a few bytes because others are full.
  // Nor for a single connection, whose own quota stops it.
  bool must_hold_back() {
    MemoryLimiter& all = *memory_limiter_;
    if (!all.clients_hold_much()) return false;
    const std::size_t unread =
        unread_ - (all.connections_behind == 1 ? std::min(unread_, all.bytes_behind) : 0);
    if (unread <= std::max(room() / 2, all.limit / 64)) return false;
    ++all.strain;  // so that stalled clients go before anyone has to wait
    return unread > room();
  }

 private:
  friend class Reservation;

  static std::size_t most_of(std::size_t bytes) { return bytes - bytes / 8; }
  std::size_t pressure() const { return std::min(bytes_, most_of(memory_limiter_->limit)); }
  std::size_t unread_within(std::size_t room) const {
    return std::min(unread_, room - std::min(room, memory_limiter_->limit / 8));
  }
  std::size_t left_by_others() const {
    return memory_limiter_->limit -
           std::min(memory_limiter_->limit, memory_limiter_->pressure - pressure());
  }

  std::shared_ptr<MemoryLimiter> memory_limiter_;
  std::size_t bytes_ = 0;
  std::size_t unread_ = 0;
  std::uint64_t refusals_ = 0;
};

// Bytes that count against an allowance for as long as this lives. It belongs to the loop's thread.
class Reservation {
 public:
  enum class Kind : std::uint8_t {
    work,      // a request that the server has, and what comes of it
    arriving,  // room for a request that its client is still sending, or keeps waiting
    unread,    // an answer that its client has not taken
  };
  enum class Claim : std::uint8_t {
    usual,
    // It belongs to a sequence that has begun, whose end is what frees room for those behind it.
    continuing,
  };

  Reservation() = default;  // counts nowhere
  Reservation(std::shared_ptr<ModelQuota> model_quota, Kind kind, std::size_t bytes = 0)
      : model_quota_(std::move(model_quota)),
        strain_(model_quota_->memory_limiter_->strain),
        kind_(kind) {
    resize(bytes);
  }
  Reservation(Reservation&& other) noexcept { swap(other); }
  Reservation& operator=(Reservation&& other) noexcept {
    Reservation(std::move(other)).swap(*this);
    return *this;
  }
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;
  ~Reservation() { resize(0); }

  const std::shared_ptr<ModelQuota>& model_quota() const { return model_quota_; }
  std::size_t bytes() const { return bytes_; }

  // Whether or not there is room.
  void resize(std::size_t bytes) {
    if (bytes == bytes_ || model_quota_ == nullptr) return;
    ModelQuota& part = *model_quota_;
    MemoryLimiter& all = *part.memory_limiter_;
    if (bytes > bytes_) all.added += bytes - bytes_;
    const std::size_t change = bytes - std::exchange(bytes_, bytes);  // it wraps to subtract
    all.pressure -= part.pressure();
    part.bytes_ += change;
    all.pressure += part.pressure();
    all.bytes += change;
    all.peak = std::max(all.peak, all.bytes);
    if (kind_ != Kind::work) all.paced_by_clients += change;
    if (kind_ == Kind::unread) part.unread_ += change;
  }
  void become(Kind kind) {
    if (kind == kind_) return;
    const std::size_t bytes = bytes_;
    resize(0);
    kind_ = kind;
    resize(bytes);
  }

  // Grows to `bytes`, unless it has as many. Throws Error if there is no room. `model` is its name.
  void admit(std::size_t bytes, std::string_view model, Claim claim = Claim::usual) {
    if (bytes <= bytes_) return;
    if (!fits(bytes, claim)) refuse(bytes, model);
    if (MemoryLimiter& all = *model_quota_->memory_limiter_; all.bytes > all.limit) ++all.strain;
    resize(bytes);
  }

  // For a client that has stalled: whether it or such clients together hold much, and anyone has
  // gone short since this was last asked.
  bool is_in_the_way(bool holds_much = false);

 private:
  bool fits(std::size_t bytes, Claim claim) const;
  [[noreturn]] void refuse(std::size_t bytes, std::string_view model);
  void swap(Reservation& other) noexcept {
    model_quota_.swap(other.model_quota_);
    std::swap(bytes_, other.bytes_);
    std::swap(strain_, other.strain_);
    std::swap(kind_, other.kind_);
  }

  std::shared_ptr<ModelQuota> model_quota_;
  std::size_t bytes_ = 0;
  std::uint64_t strain_ = 0;
  Kind kind_ = Kind::work;
};

// A client has stalled if it reads less than this in a second, or sends less in several running.
inline constexpr std::size_t least_progress_bytes = 16 << 10;
inline constexpr int sender_stall_seconds = 3;

}  // namespace pyruntime
