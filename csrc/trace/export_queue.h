// Passes finished traces from the event loop's thread to the thread that writes or exports them.
#pragma once

#include <condition_variable>
#include <mutex>

#include "trace/record.h"

namespace pyruntime {

// The traces taken under one setting are a series, and are filed together.
struct TraceSeries {
  std::uint64_t id = 0;
  std::uint32_t log_frequency = 0;
  bool is_counted = false;   // it ends after a set number of traces
  bool is_complete = false;  // and all of them have been taken
};

struct ExportItem {
  TraceSeries series;
  std::optional<TraceRecord> record;  // none marks the end of the series
};

class TraceExportQueue {
 public:
  static constexpr std::size_t max_bytes = 128 << 20;
  // So that the writer wakes, and takes the GIL, once for many traces.
  static constexpr Duration gathering_time = std::chrono::milliseconds(20);

  // Never waits for the writer: if the queue is full, the record is dropped.
  void post(ExportItem item) {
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

  // Waits for items, and a moment longer for more. Returns none once it is closed and drained.
  std::vector<ExportItem> take() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return is_closed_ || !items_.empty(); });
    changed_.wait_for(lock, gathering_time, [this] { return is_closed_; });
    bytes_ = 0;
    return std::exchange(items_, {});
  }

  void close() {
    const std::lock_guard lock(mutex_);
    is_closed_ = true;
    changed_.notify_one();
  }

  std::uint64_t dropped() const {
    const std::lock_guard lock(mutex_);
    return dropped_;
  }

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<ExportItem> items_;
  std::size_t bytes_ = 0;
  std::uint64_t dropped_ = 0;
  bool is_closed_ = false;
};

}  // namespace pyruntime
