#include "core/statistics.h"

#include <algorithm>
#include <utility>

namespace pyruntime {
namespace {

DurationCounter& counter_for(const Response& response, ResponseStatistics& counters) {
  if (response.status.code == Code::cancelled) return counters.cancel;
  if (!response.status.ok()) return counters.fail;
  return response.is_empty ? counters.empty : counters.success;
}

}  // namespace

void Statistics::keep_quantiles() {
  for (Latency* latency : {&success, &queue, &compute_input, &compute_infer, &compute_output,
                           &cache_hit, &cache_miss}) {
    if (!latency->recent) latency->recent = std::make_unique<QuantileWindow>();
  }
}

void Statistics::add_response(const Response& response, bool is_decoupled,
                              ResponseProgress& progress, Instant now) {
  last_error.note(response.status);
  const std::uint64_t position = progress.responses++;
  const Duration wait = now - std::exchange(progress.since, now);
  if (first_response_ms && position == 0 && response.status.ok()) {
    first_response_ms->add(std::chrono::duration<double, std::milli>(wait).count());
  }
  if (!is_decoupled || position >= max_response_positions) return;
  if (position == responses.size()) responses.emplace_back();
  counter_for(response, responses[position]).add(wait);
}

void Statistics::add_request(const Response& response, Instant arrived, Instant now) {
  last_inference = now;
  if (!response.status.ok()) {
    fail.add(now - arrived);
    ++failures[response.status.code];
    return;
  }
  const Timing& timing = response.timing;
  success.observe(now - arrived, now);
  queue.observe(timing.queue, now);
  compute_input.observe(timing.compute_input, now);
  compute_infer.observe(timing.compute_infer, now);
  compute_output.observe(timing.compute_output, now);
  inference_count += std::max(response.rows, 1U);
}

void Statistics::add_cache_hit(Duration lookup, Instant now) {
  last_inference = now;
  success.observe(lookup, now);
  queue.observe({}, now);
  cache_hit.observe(lookup, now);
}

void Statistics::add_execution(std::uint32_t rows, const Timing& timing) {
  ++execution_count;
  BatchStatistics& batch = batches[rows];
  batch.compute_input.add(timing.compute_input);
  batch.compute_infer.add(timing.compute_infer);
  batch.compute_output.add(timing.compute_output);
}

}  // namespace pyruntime
