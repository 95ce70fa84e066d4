#include "trace/export_queue.h"

#include <utility>

namespace pyruntime {
namespace {

// So that the writer wakes, and takes the GIL, once for many traces.
constexpr Duration gathering_time = std::chrono::milliseconds(20);

}  // namespace

void TraceExportQueue::post(ExportItem item) {
  const std::size_t bytes = item.record ? item.record->bytes : 0;
  const std::lock_guard lock(mutex_);
  if (is_closed_) return;
  if (bytes_ + bytes > max_bytes) {
    ++dropped_;
    return;
  }
  bytes_ += bytes;
  items_.push_back(std::move(item));
  if (items_.size() == 1) changed_.notify_one();
}

std::vector<ExportItem> TraceExportQueue::take() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return is_closed_ || !items_.empty(); });
  changed_.wait_for(lock, gathering_time, [this] { return is_closed_; });
  bytes_ = 0;
  return std::exchange(items_, {});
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
