#include "frontend/grpc/keepalive.h"

#include <algorithm>
#include <utility>

namespace pyruntime {
namespace {

constexpr Duration notice_period = std::chrono::seconds(1);
constexpr Duration idle_ping_interval = std::chrono::hours(2);

}  // namespace

Keepalive::Keepalive(const KeepaliveOptions& options, Instant now)
    : options_(options),
      ping_at_(after(now, options.time)),
      notice_at_(after(now, options.max_age)),
      retire_at_(after(notice_at_, notice_period)),
      close_at_(after(retire_at_, options.max_age_grace)) {}

bool Keepalive::on_client_ping(Instant now, bool has_calls) {
  const bool is_permitted = has_calls || options_.permits_without_calls;
  const Duration interval = is_permitted ? options_.min_ping_interval : idle_ping_interval;
  if (std::exchange(last_client_ping_, now) > now - interval) ++strikes_;
  return options_.max_ping_strikes == 0 || strikes_ <= options_.max_ping_strikes;
}

Instant Keepalive::next_due() const {
  return std::min({ping_at_, give_up_at_, notice_at_, retire_at_, close_at_});
}

Keepalive::Action Keepalive::next(Instant now, bool has_calls) {
  const auto has_come = [now](Instant& due) {
    return due <= now && std::exchange(due, never) != never;
  };
  if (has_come(give_up_at_) || has_come(close_at_)) return Action::close;
  if (has_come(notice_at_)) return Action::give_notice;
  if (has_come(retire_at_)) return Action::retire;
  if (now < ping_at_) return Action::none;
  ping_at_ = after(now, options_.time);
  const std::uint32_t most = options_.max_pings_without_data;
  if (give_up_at_ != never || !(has_calls || options_.permits_without_calls) ||
      (most != 0 && pings_without_data_ >= most)) {
    return Action::none;
  }
  ++pings_without_data_;
  give_up_at_ = after(now, options_.timeout);
  return Action::ping;
}

}  // namespace pyruntime
