// Tells an InferStream whether it must keep reading although its model is busy.
//
// An open sequence with no request left to run keeps its slot until its next request is read, and
// the stream's other requests may be waiting for that slot. To stop reading would then deadlock.
#pragma once

#include <map>
#include <optional>
#include <utility>

#include "core/model.h"

namespace pyruntime {

class StreamSequences {
  struct Sequence {
    std::size_t unanswered = 0;
    bool has_ended = false;
  };
  using Sequences = std::map<std::pair<const Model*, SequenceId>, Sequence>;

 public:
  using Handle = std::optional<Sequences::iterator>;

  bool needs_more_requests() const { return idle_ != 0 || has_lost_count_; }

  Handle on_request(const Model& model, const Context& context) {
    has_lost_count_ |= sequences_.size() >= max_sequences;
    if (has_lost_count_) return std::nullopt;
    const auto [handle, is_new] = sequences_.try_emplace({&model, context.sequence_id});
    if (handle->second.unanswered++ == 0 && !is_new) --idle_;
    handle->second.has_ended = context.sequence_end;
    return handle;
  }

  void on_response(Handle handle) {
    if (!handle || --(*handle)->second.unanswered != 0) return;
    if ((*handle)->second.has_ended) {
      sequences_.erase(*handle);
    } else {
      ++idle_;
    }
  }

 private:
  static constexpr std::size_t max_sequences = 4096;  // a client may never end them

  Sequences sequences_;
  std::size_t idle_ = 0;  // open sequences with no unanswered request
  bool has_lost_count_ = false;
};

}  // namespace pyruntime
