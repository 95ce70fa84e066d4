// The bytes that have come for a gRPC call which is not ready for them. There may be megabytes, so
// they are kept in pieces, and nothing done to them copies more than one.
#pragma once

#include <cstddef>
#include <list>
#include <string>
#include <string_view>
#include <utility>

#include "frontend/read_fairness.h"

namespace pyruntime {

class Backlog {
 public:
  bool empty() const { return pieces_.empty(); }
  // The bytes that it holds, which include those already taken from its first piece.
  std::size_t size() const { return size_; }

  void append(std::string_view bytes) {
    if (empty() || pieces_.back().size() + bytes.size() > bulk_slice_bytes(false)) {
      pieces_.emplace_back();
    }
    pieces_.back() += bytes;
    size_ += bytes.size();
  }

  std::string_view front() const {
    return empty() ? std::string_view() : std::string_view(pieces_.front()).substr(taken_);
  }
  // Takes up to `front().size()` bytes.
  void consume(std::size_t count) {
    taken_ += count;
    if (empty() || taken_ < pieces_.front().size()) return;
    size_ -= std::exchange(taken_, 0);
    pieces_.pop_front();
  }

 private:
  std::list<std::string> pieces_;  // none is empty
  std::size_t size_ = 0;
  std::size_t taken_ = 0;
};

}  // namespace pyruntime
