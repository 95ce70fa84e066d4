// What a gRPC call counts for in the budget, and giving up a client that holds room in vain.
#include <algorithm>
#include <array>

#include "base/text.h"
#include "engine/engine.h"
#include "frontend/admission.h"
#include "frontend/grpc/call.h"
#include "frontend/seldon_headers.h"

namespace pyruntime {

void GrpcCall::find_room() {
  const RequestHead head(is_hosted() || reader_.is_compressed() ? "" : reader_.head());
  const std::string model(head.model.empty() ? model_named_by(metadata_.model) : head.model);
  const std::string version(head.version);
  try {
    arriving_ = reserve(engine_, model, version, reader_.size());
  } catch (const Error& error) {
    if (!stream_ || reader_.is_compressed()) throw;
    refusal_ = error.status();
    return reader_.skip();
  }
  reader_.make_room(engine_.pool());
}

// HTTP/2 has let the client send these bytes, so a stream of requests cannot refuse them.
void GrpcCall::weigh_backlog() {
  if (!stream_) {
    if (!backlog_reservation_.model_quota()) {
      backlog_reservation_ = {engine_.core().common_quota(), Reservation::Kind::arriving};
    }
    backlog_reservation_.resize(std::min(backlog_reservation_.bytes(), backlog_.size()));
    if (backlog_.size() > head_bytes) backlog_reservation_.admit(backlog_.size(), "");
  } else if (backlog_reservation_.model_quota() == stream_->last_asked()) {
    backlog_reservation_.resize(backlog_.size());
  } else {
    backlog_reservation_ = {stream_->last_asked(), Reservation::Kind::arriving, backlog_.size()};
  }
}

void GrpcCall::weigh_output(std::size_t bytes) {
  if (bytes == 0 || !(stream_ || infer_context_)) return unread_.resize(0);
  const auto& model_quota =
      stream_ ? stream_->last_answered() : infer_context_->model().model_quota();
  if (unread_.model_quota() != model_quota) unread_ = {model_quota, connection_.quota()};
  unread_.resize(bytes);
}

bool GrpcCall::check_progress() {
  const bool is_sending = stream_ ? !reader_.is_whole() && arriving_.bytes() != 0
                                  : !is_half_closed_ && arriving_.bytes() + taken_.bytes() != 0;
  const bool is_reading = unread_.bytes() != 0 && !unsent().empty();
  const bool is_awaited = is_sending || is_reading || (is_hosted() && !backlog_.empty());
  const bool is_in_the_way =
      std::ranges::count(std::array{arriving_.is_in_the_way(), taken_.is_in_the_way(),
                                    unread_.is_in_the_way(), backlog_reservation_.is_in_the_way()},
                         true) != 0;
  // Its time starts at the first check that finds it so.
  const std::size_t moved = std::exchange(progress_, is_awaited ? 0 : least_progress_bytes);
  stalled_seconds_ = is_awaited && moved < least_progress_bytes ? stalled_seconds_ + 1 : 0;
  if (!is_in_the_way || stalled_seconds_ < (is_reading ? 1 : sender_stall_seconds))
    return is_awaited;
  std::string().swap(out_);
  sent_ = 0;
  unread_.resize(0);
  status_.reset();
  end({Code::unavailable, text("the server is overloaded, and this call's client has neither sent "
                               "nor read for ",
                               stalled_seconds_, " s")});
  return false;
}

}  // namespace pyruntime
