// A model's counters, with the meanings of Triton's statistics extension. The core and the
// schedulers update them. The metrics, the statistics API and the live view read them.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "core/latency_distribution.h"
#include "core/request.h"

namespace pyruntime {

struct DurationCounter {
  std::uint64_t count = 0;
  std::uint64_t ns = 0;

  void add(Duration time) {
    ++count;
    ns += static_cast<std::uint64_t>(time.count());
  }
};

// A counter that can also give quantiles.
struct Latency : DurationCounter {
  std::unique_ptr<QuantileWindow> recent;  // null unless summaries were asked for

  void observe(Duration time, Instant now) {
    add(time);
    if (recent) recent->add(time, now);
  }
};

// The text of the latest failure that was not a cancel.
struct LastError {
  static constexpr std::size_t max_bytes = 4096;
  std::string text;

  void note(const Status& status) {
    if (!status.ok() && status.code != Code::cancelled) text.assign(status.message, 0, max_bytes);
  }
};

struct BatchStatistics {
  DurationCounter compute_input;
  DurationCounter compute_infer;
  DurationCounter compute_output;
};

// The responses at one position in their streams, each timed from the one before.
struct ResponseStatistics {
  DurationCounter success;
  DurationCounter fail;
  DurationCounter empty;
  DurationCounter cancel;
};

// How far a call's responses have got.
struct ResponseProgress {
  std::uint64_t responses = 0;
  Instant since;  // the last response, or the call's arrival
};

struct Statistics {
  static constexpr std::size_t max_response_positions = 1024;

  DurationCounter fail;
  // These count each successful request. The counters in `batches` count each execution.
  Latency success;
  Latency queue;
  Latency compute_input;
  Latency compute_infer;
  Latency compute_output;
  Latency cache_hit;
  Latency cache_miss;
  std::uint64_t inference_count = 0;  // rows
  std::uint64_t execution_count = 0;
  Instant last_inference;
  std::map<Code, std::uint64_t> failures;
  LastError last_error;
  std::map<std::uint32_t, BatchStatistics> batches;  // by rows
  std::vector<ResponseStatistics> responses;         // of a decoupled model
  std::optional<Histogram> first_response_ms;
  std::uint64_t copied_bytes = 0;

  void keep_quantiles();

  void add_response(const Response& response, bool is_decoupled, ResponseProgress& progress,
                    Instant now);
  void add_request(const Response& response, Instant arrived, Instant now);
  // In place of `add_request`: a success, but no inference.
  void add_cache_hit(Duration lookup, Instant now);
  void add_execution(std::uint32_t rows, const Timing& timing);
};

}  // namespace pyruntime
