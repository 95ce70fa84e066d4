#include "core/memory_limiter.h"

#include "base/text.h"

namespace pyruntime {

bool Reservation::fits(std::size_t bytes, Priority priority) const {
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

void Reservation::refuse(std::size_t bytes, std::string_view model) {
  MemoryLimiter& limiter = *quota_->limiter_;
  ++quota_->refusals_;
  ++limiter.shortages;
  const std::string for_model =
      model.empty() ? "" : text(", ", quota_->bytes_ - bytes_, " of them for model '", model, "'");
  throw Error(Code::unavailable,
              text("the server is overloaded: ", limiter.bytes - bytes_, " bytes are waiting",
                   for_model, ", and this request needs ", bytes,
                   "; try again later, or raise --max-waiting-bytes from ", limiter.limit));
}

bool Reservation::has_blocked_others(bool client_holds_much) {
  if (bytes_ == 0) return false;
  const MemoryLimiter& limiter = *quota_->limiter_;
  return std::exchange(shortages_seen_, limiter.shortages) != limiter.shortages &&
         (client_holds_much || limiter.do_clients_hold_much());
}

}  // namespace pyruntime
