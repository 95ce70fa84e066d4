#include "trace/export_queue.h"

#include <utility>

namespace pyruntime {
namespace {

// So that the writer wakes, and takes the GIL, once for many traces.
constexpr Duration gathering_time = std::chrono::milliseconds(20);

}  // namespace

void TraceExportQueue::post(Letter letter) {
  const std::size_t bytes = letter.record ? letter.record->bytes : 0;
  const std::lock_guard lock(mutex_);
  if (is_closed_) return;
  if (bytes_ + bytes > max_bytes) {
    ++dropped_;
    return;
  }
  bytes_ += bytes;
  letters_.push_back(std::move(letter));
  if (letters_.size() == 1) changed_.notify_one();
}

std::vector<Letter> TraceExportQueue::take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return is_closed_ || !letters_.empty(); });
  changed_.wait_for(lock, gathering_time, [this] { return is_closed_; });
  bytes_ = 0;
  return std::exchange(letters_, {});
}

void TraceExportQueue::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  changed_.notify_one();
}

std::uint64_t TraceExportQueue::dropped() const {
  const std::lock_guard lock(mutex_);
  return dropped_;
}

}  // namespace pyruntime
