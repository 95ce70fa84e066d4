// Enforces --max-waiting-bytes, the limit on the memory that requests and responses hold while they
// wait in the server. `Reservation::admit` is where a request is refused for memory.
//
//   MemoryLimiter   the server's totals; the core has one
//   ModelQuota      one model's share of them; a graph counts as one model
//   Reservation     bytes that count against a quota until it is destroyed
//
// A frontend admits a request as soon as it knows its size and model (frontend/admission.h). The
// reservation then moves with the request until the model responds. Tensors between a graph's steps
// count too, as does a response until the socket has taken it (core/connection_quota.h). All of
// this runs on the event loop's thread.
//
// The rules:
// - Only a new request is ever refused. What an admitted request needs later is counted without a
//   check, so the total can pass the limit. New requests are refused until it falls again.
// - A model may use 7/8 of what the other models leave free, so that a flood on one model, or on
//   several, does not block the rest.
// - A request that is alone at its model passes, however large, if the other models hold under 1/8
//   of the limit. If it is at most 1/64 of the limit, it passes whatever they hold.
// - Unread responses count against their model, but leave up to 1/8 of the limit for new requests.
//   A model whose unread responses fill its quota is paused until clients read them or are dropped.
// - A client that has stopped sending or reading is dropped only if others are short of the memory
//   that it holds (frontend/stall_detector.h).
#pragma once

#include <algorithm>
#include <cstddef>
#include <limits>
#include <utility>

#include "base/status.h"
#include "base/text.h"

namespace pyruntime {

// What each request counts for on top of its tensors: the server's own records of it.
inline constexpr std::size_t request_overhead_bytes = 4096;

// Reservations, quotas and connections keep these totals up to date.
struct MemoryLimiter {
  std::size_t limit = std::numeric_limits<std::size_t>::max() / 2;
  std::size_t bytes = 0;  // of all reservations
  // The same, but no model counts for more than 7/8 of the limit. Quotas are computed from this, so
  // that one huge request or response shuts out only its own model's clients.
  std::size_t capped_bytes = 0;
  // What only clients can free: requests that are still arriving, and unread responses.
  std::size_t client_held_bytes = 0;
  // How often memory has been short: a request was refused or admitted over the limit, or a model
  // came close to being paused.
  std::uint64_t shortages = 0;
  std::size_t connections_over_quota = 0;  // see ConnectionQuota
  std::size_t over_quota_bytes = 0;        // the unread responses of those connections
  // The highest `bytes`, and the sum of its increases, since the engine reset them. It uses them to
  // decide when to return freed memory to the system.
  std::size_t peak = 0;
  std::size_t added = 0;

  // Whether dropping stalled clients could free a useful amount.
  bool do_clients_hold_much() const { return client_held_bytes > limit / 8; }
};

// One model's share of the limit. Reservations keep it alive, so it may outlive the model.
class ModelQuota {
 public:
  explicit ModelQuota(std::shared_ptr<MemoryLimiter> limiter) : limiter_(std::move(limiter)) {}

  std::size_t bytes() const { return bytes_; }
  std::uint64_t refusals() const { return refusals_; }
  // The most that the model may hold, given what the other models hold now.
  std::size_t capacity() const { return seven_eighths(left_by_others()); }
  // The same, less the part that its unread responses take.
  std::size_t capacity_for_requests() const { return capacity() - unread_counted(capacity()); }

  // Whether unread responses fill the quota, so that the model should start no batch for now. The
  // core asks before each dispatch. It also counts a shortage when the quota is half full.
  bool must_pause_model();

 private:
  friend class Reservation;

  static std::size_t seven_eighths(std::size_t bytes) { return bytes - bytes / 8; }
  std::size_t capped_bytes() const { return std::min(bytes_, seven_eighths(limiter_->limit)); }
  std::size_t left_by_others() const {
    return limiter_->limit - std::min(limiter_->limit, limiter_->capped_bytes - capped_bytes());
  }
  // How much of `capacity` the unread responses take away from new requests.
  std::size_t unread_counted(std::size_t capacity) const {
    return std::min(unread_, capacity - std::min(capacity, limiter_->limit / 8));
  }

  std::shared_ptr<MemoryLimiter> limiter_;
  std::size_t bytes_ = 0;
  std::size_t unread_ = 0;  // the part of `bytes_` that is unread responses
  std::uint64_t refusals_ = 0;
};

inline bool ModelQuota::must_pause_model() {
  MemoryLimiter& limiter = *limiter_;
  // While clients hold little, stalled ones are not dropped, so a pause might never end.
  if (!limiter.do_clients_hold_much()) return false;
  // A single slow connection is stopped by its own quota, and need not pause the model for others.
  const std::size_t unread =
      unread_ -
      (limiter.connections_over_quota == 1 ? std::min(unread_, limiter.over_quota_bytes) : 0);
  if (unread <= std::max(capacity() / 2, limiter.limit / 64)) return false;
  ++limiter.shortages;  // this has stalled clients dropped, before the model must pause
  return unread > capacity();
}

// Bytes that count against a model's quota until this is destroyed. It allocates nothing itself.
class Reservation {
 public:
  enum class Kind : std::uint8_t {
    work,      // a request that has arrived whole, and the tensors that are made for it
    arriving,  // a request that waits for its client: to send the rest, or to read earlier replies
    unread,    // a response that its client has not read
  };
  enum class Priority : std::uint8_t {
    normal,
    // A request of a sequence that has begun may also use the last 1/8, because the sequence must
    // end before those that wait for its slot can run and free their memory.
    open_sequence,
  };

  Reservation() = default;  // has no quota: it counts nothing, and cannot `admit`
  Reservation(std::shared_ptr<ModelQuota> quota, Kind kind, std::size_t bytes = 0)
      : quota_(std::move(quota)), shortages_seen_(quota_->limiter_->shortages), kind_(kind) {
    resize(bytes);
  }
  Reservation(Reservation&& other) noexcept { swap(other); }
  Reservation& operator=(Reservation&& other) noexcept {
    Reservation(std::move(other)).swap(*this);
    return *this;
  }
  ~Reservation() { resize(0); }

  const std::shared_ptr<ModelQuota>& model_quota() const { return quota_; }
  std::size_t bytes() const { return bytes_; }

  // Grows to at least `bytes`, or throws Error (UNAVAILABLE) if the rules above do not allow it.
  // `model` is the name for the error's message, and may be empty.
  void admit(std::size_t bytes, std::string_view model, Priority priority = Priority::normal) {
    if (bytes <= bytes_) return;
    if (!fits(bytes, priority)) refuse(bytes, model);
    MemoryLimiter& limiter = *quota_->limiter_;
    if (limiter.bytes > limiter.limit) ++limiter.shortages;
    resize(bytes);
  }

  // Grows or shrinks with no check against the limit.
  void resize(std::size_t bytes) {
    if (bytes == bytes_ || quota_ == nullptr) return;
    ModelQuota& quota = *quota_;
    MemoryLimiter& limiter = *quota.limiter_;
    if (bytes > bytes_) limiter.added += bytes - bytes_;
    const std::size_t change = bytes - std::exchange(bytes_, bytes);  // it wraps to subtract
    limiter.capped_bytes -= quota.capped_bytes();
    quota.bytes_ += change;
    limiter.capped_bytes += quota.capped_bytes();
    limiter.bytes += change;
    limiter.peak = std::max(limiter.peak, limiter.bytes);
    if (kind_ != Kind::work) limiter.client_held_bytes += change;
    if (kind_ == Kind::unread) quota.unread_ += change;
  }

  void set_kind(Kind kind) {
    if (kind == kind_) return;
    const std::size_t bytes = bytes_;
    resize(0);
    kind_ = kind;
    resize(bytes);
  }

  // For stall detection. True if memory has been short since the last call, and either clients
  // together hold much of it or the caller knows that this client does.
  bool has_blocked_others(bool client_holds_much = false) {
    if (bytes_ == 0) return false;
    const MemoryLimiter& limiter = *quota_->limiter_;
    return std::exchange(shortages_seen_, limiter.shortages) != limiter.shortages &&
           (client_holds_much || limiter.do_clients_hold_much());
  }

 private:
  bool fits(std::size_t bytes, Priority priority) const {
    invariant(kind_ != Kind::unread);
    const ModelQuota& quota = *quota_;
    const std::size_t limit = quota.limiter_->limit;
    const std::size_t left = quota.left_by_others();
    const std::size_t other_requests = quota.bytes_ - bytes_ - quota.unread_;
    if (other_requests == 0) {
      return std::min(bytes, ModelQuota::seven_eighths(limit)) <= std::max(left, limit / 64);
    }
    const std::size_t capacity = priority == Priority::open_sequence ? left : quota.capacity();
    const std::size_t held = other_requests + quota.unread_counted(capacity);
    return held <= capacity && bytes <= capacity - held;
  }

  [[noreturn]] void refuse(std::size_t bytes, std::string_view model) {
    MemoryLimiter& limiter = *quota_->limiter_;
    ++quota_->refusals_;
    ++limiter.shortages;
    const std::string for_model =
        model.empty() ? ""
                      : text(", ", quota_->bytes_ - bytes_, " of them for model '", model, "'");
    throw Error(Code::unavailable,
                text("the server is overloaded: ", limiter.bytes - bytes_, " bytes are waiting",
                     for_model, ", and this request needs ", bytes,
                     "; try again later, or raise --max-waiting-bytes from ", limiter.limit));
  }

  void swap(Reservation& other) noexcept {
    quota_.swap(other.quota_);
    std::swap(bytes_, other.bytes_);
    std::swap(shortages_seen_, other.shortages_seen_);
    std::swap(kind_, other.kind_);
  }

  std::shared_ptr<ModelQuota> quota_;
  std::size_t bytes_ = 0;
  std::uint64_t shortages_seen_ = 0;
  Kind kind_ = Kind::work;
};

}  // namespace pyruntime
