// A model's counters, with the meanings of Triton's statistics extension.
#pragma once

#include <cstdint>
#include <map>

#include "core/request.h"

namespace pyruntime {

struct Tally {
  std::uint64_t count = 0;
  std::uint64_t ns = 0;

  void add(Duration time) {
    ++count;
    ns += static_cast<std::uint64_t>(time.count());
  }
};

struct BatchStatistics {
  Tally compute_input;
  Tally compute_infer;
  Tally compute_output;

  void add(const Timing& timing) {
    compute_input.add(timing.compute_input);
    compute_infer.add(timing.compute_infer);
    compute_output.add(timing.compute_output);
  }
};

// The inherited tallies count each successful request; those in `batches`, each execution.
struct Statistics : BatchStatistics {
  Tally success;
  Tally fail;
  Tally queue;
  Tally cache_hit;
  Tally cache_miss;
  std::uint64_t inference_count = 0;  // rows
  std::uint64_t execution_count = 0;
  Instant last_inference;
  std::map<Code, std::uint64_t> failures;
  std::map<std::uint32_t, BatchStatistics> batches;  // by rows
  std::uint64_t copied_bytes = 0;

  void add_request(const Response& response, Instant arrived, Instant now) {
    last_inference = now;
    if (!response.status.ok()) {
      fail.add(now - arrived);
      ++failures[response.status.code];
      return;
    }
    success.add(now - arrived);
    queue.add(response.timing.queue);
    add(response.timing);
    inference_count += std::max(response.rows, 1U);
  }

  // In place of `add_request`: a success, but no inference.
  void add_cache_hit(Duration lookup, Instant now) {
    last_inference = now;
    success.add(lookup);
    queue.add({});
    cache_hit.add(lookup);
  }

  void add_execution(std::uint32_t rows, const Timing& timing) {
    ++execution_count;
    batches[rows].add(timing);
  }
};

}  // namespace pyruntime
