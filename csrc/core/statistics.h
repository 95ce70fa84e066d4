// A model's counters, with the meanings of Triton's statistics extension. The core and the
// schedulers update them. The metrics, the statistics API and the live view read them.
#pragma once

#include <map>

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

  DurationCounter& counter_for(const Response& response) {
    if (response.status.code == Code::cancelled) return cancel;
    if (!response.status.ok()) return fail;
    return response.is_empty ? empty : success;
  }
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

  void keep_quantiles() {
    for (Latency* latency : {&success, &queue, &compute_input, &compute_infer, &compute_output,
                             &cache_hit, &cache_miss}) {
      if (!latency->recent) latency->recent = std::make_unique<QuantileWindow>();
    }
  }

  void add_response(const Response& response, bool is_decoupled, ResponseProgress& progress,
                    Instant now) {
    last_error.note(response.status);
    const std::uint64_t position = progress.responses++;
    const Duration wait = now - std::exchange(progress.since, now);
    if (first_response_ms && position == 0 && response.status.ok()) {
      first_response_ms->add(std::chrono::duration<double, std::milli>(wait).count());
    }
    if (!is_decoupled || position >= max_response_positions) return;
    if (position == responses.size()) responses.emplace_back();
    responses[position].counter_for(response).add(wait);
  }

  void add_request(Code outcome, std::uint32_t rows, const Timing& timing, Instant arrived,
                   Instant now) {
    last_inference = now;
    if (outcome != Code::ok) {
      fail.add(now - arrived);
      ++failures[outcome];
      return;
    }
    success.observe(now - arrived, now);
    queue.observe(timing.queue, now);
    compute_input.observe(timing.compute_input, now);
    compute_infer.observe(timing.compute_infer, now);
    compute_output.observe(timing.compute_output, now);
    inference_count += rows;
  }

  // In place of `add_request`: a success, but no inference.
  void add_cache_hit(Duration lookup, Instant now) {
    last_inference = now;
    success.observe(lookup, now);
    queue.observe({}, now);
    cache_hit.observe(lookup, now);
  }

  void add_execution(std::uint32_t rows, const Timing& timing) {
    ++execution_count;
    BatchStatistics& batch = batches[rows];
    batch.compute_input.add(timing.compute_input);
    batch.compute_infer.add(timing.compute_infer);
    batch.compute_output.add(timing.compute_output);
  }
};

}  // namespace pyruntime
