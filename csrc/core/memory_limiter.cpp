#include "core/memory_limiter.h"

#include "base/text.h"

namespace pyruntime {

bool Reservation::fits(std::size_t bytes, Claim claim) const {
  invariant(kind_ != Kind::unread);
  const ModelQuota& part = *model_quota_;
  const std::size_t limit = part.memory_limiter_->limit;
  const std::size_t left = part.left_by_others();
  if (const std::size_t work = part.bytes_ - bytes_ - part.unread_; work != 0) {
    const std::size_t room = claim == Claim::continuing ? left : ModelQuota::most_of(left);
    const std::size_t held = work + part.unread_within(room);
    return held <= room && bytes <= room - held;
  }
  // No other request waits at its model. A small one passes even if admitted work has outgrown the
  // bound.
  return std::min(bytes, ModelQuota::most_of(limit)) <= std::max(left, limit / 64);
}

void Reservation::refuse(std::size_t bytes, std::string_view model) {
  MemoryLimiter& all = *model_quota_->memory_limiter_;
  ++model_quota_->refusals_;
  ++all.strain;
  throw Error(Code::unavailable,
              text("the server is overloaded: ", all.bytes - bytes_, " bytes are waiting",
                   model.empty() ? ""
                                 : text(", ", model_quota_->bytes_ - bytes_, " of them for model '",
                                        model, "'"),
                   ", and this request needs ", bytes, "; try again later, or raise ",
                   "--max-waiting-bytes from ", all.limit));
}

bool Reservation::is_in_the_way(bool holds_much) {
  if (bytes_ == 0) return false;
  const MemoryLimiter& all = *model_quota_->memory_limiter_;
  return std::exchange(strain_, all.strain) != all.strain &&
         (holds_much || all.clients_hold_much());
}

}  // namespace pyruntime
