// Passes finished traces from the event loop's thread to the thread that writes or exports them.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <vector>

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

  // Never waits for the writer: if the queue is full, the record is dropped.
  void post(ExportItem item);
  // Waits for items, and a moment longer for more. Returns none once it is closed and drained.
  std::vector<ExportItem> take();
  void close();

  std::uint64_t dropped() const;

 private:
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<ExportItem> items_;
  std::size_t bytes_ = 0;
  std::uint64_t dropped_ = 0;
  bool is_closed_ = false;
};

}  // namespace pyruntime
