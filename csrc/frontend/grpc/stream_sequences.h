// The sequences that one stream has begun. One that holds a slot, and has nothing left to run,
// frees it only if the stream is read further, so the stream must not then wait for its other
// requests.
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
  using Place = std::optional<Sequences::iterator>;

  bool need_more() const { return hungry_ != 0 || has_lost_count_; }

  Place on_request(const Model& model, const Context& context) {
    has_lost_count_ |= sequences_.size() >= most_sequences;
    if (has_lost_count_) return std::nullopt;
    const auto [place, is_new] = sequences_.try_emplace({&model, context.sequence_id});
    if (place->second.unanswered++ == 0 && !is_new) --hungry_;
    place->second.has_ended = context.sequence_end;
    return place;
  }

  void on_answer(Place place) {
    if (!place || --(*place)->second.unanswered != 0) return;
    if ((*place)->second.has_ended) {
      sequences_.erase(*place);
    } else {
      ++hungry_;
    }
  }

 private:
  static constexpr std::size_t most_sequences = 4096;  // a client may never end them

  Sequences sequences_;
  std::size_t hungry_ = 0;
  bool has_lost_count_ = false;
};

}  // namespace pyruntime
