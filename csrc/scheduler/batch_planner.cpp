#include "scheduler/batch_planner.h"

#include <cmath>
#include <limits>

namespace pyruntime {
namespace {

// The part of a batch's time that one more call must save. It is also about the most throughput
// that is given up for the sake of shorter batches.
constexpr double least_saving = 1.0 / 32;
// A batch of this many nanoseconds delays its calls too much to grow for a doubtful saving.
constexpr double long_batch = 10e6;
// Until costs are known, this part of a batch may be padding.
constexpr double most_padding_unmeasured = 0.25;
// Afterwards, all of its padding may cost this part of one more run. Two batches of closer lengths
// would soon be cheaper, and on a busy machine the wait for a core inflates a run's measured cost.
constexpr double most_padding_measured = 1.0 / 3;
// Bounds the memory of a padded batch, for a model that sets no budget.
constexpr double default_max_tokens = 16384;
// How many calls are searched for similar lengths, or twice the batch's rows if that is more.
constexpr std::size_t least_window = 64;

constexpr double unlimited = std::numeric_limits<double>::infinity();

// The length that all of a request's padded inputs have, or zero if they differ.
std::int64_t padded_length(const Tensors& inputs, const Padding& padding) {
  std::optional<std::int64_t> length;
  for (const Tensor& tensor : inputs) {
    const PaddedInput* padded = find_named(padding.inputs, tensor.name);
    if (padded == nullptr) continue;
    const std::int64_t own = tensor.shape.at(padded->axis);
    if (length.value_or(own) != own) return 0;
    length = own;
  }
  return length.value_or(0);
}

double elements_in_largest(const Tensors& inputs) {
  double most = 0;
  for (const Tensor& tensor : inputs) {
    double count = 1;
    for (const std::int64_t size : tensor.shape) count *= static_cast<double>(size);
    most = std::max(most, count);
  }
  return most;
}

double longest_padded_input(const Tensors& inputs, const Padding& padding) {
  std::int64_t most = 0;
  for (const PaddedInput& padded : padding.inputs) {
    const Tensor* tensor = find_named(inputs, padded.name);
    if (tensor != nullptr) most = std::max(most, tensor->shape.at(padded.axis));
  }
  return static_cast<double>(most);
}

bool is_same_class(const QueuePosition& one, const QueuePosition& other) {
  return one.level == other.level && one.is_delayed == other.is_delayed;
}

}  // namespace

BatchPlanner::BatchPlanner(const Signature& signature, const SchedulerOptions& options,
                           BatchCosts& costs)
    : signature_(signature),
      options_(options),
      costs_(costs),
      pads_(!options.padding.inputs.empty()),
      // A configuration that prefers no size has been given the maximum as its default.
      sizes_by_cost_(options.max_delay_us == 0 &&
                     std::ranges::all_of(options.preferred_sizes, [&](std::uint32_t size) {
                       return size == signature.max_batch_size;
                     })) {}

BatchPlan BatchPlanner::plan(const RequestQueue& queue, std::size_t idle_instances, Instant now,
                             std::vector<Call*>& batch) {
  const auto& [position, head] = *queue.begin();
  batch.assign(1, head);
  size_ = {};
  is_trial_ = false;
  if (!options_.has_dynamic_batching || !signature_.batches()) return {.calls = 1, .is_full = true};
  if (queue.size() == 1) return plan_batch(batch, false, signature_, options_, now);

  const auto start = [&, first = candidate(position, *head)] {
    chosen_.assign(1, first);
    size_ = first.size;
    unpadded_ = size_.elements;
  };
  const auto choose = [&] {
    pads_ && !options_.preserves_order ? choose_by_length(queue) : choose_in_order(queue);
  };
  start();
  share_ = fair_share(queue, idle_instances);
  choose();
  // A trial is a pair in place of a lone call, or a lone call in place of a batch.
  if (costs_.needs_trial() && (sizes_by_cost_ || chosen_.size() == 1)) {
    is_trial_ = true;
    chosen_.size() == 1 ? choose() : start();
  }

  for (const Candidate& one : std::span(chosen_).subspan(1)) batch.push_back(one.call);
  const BatchPlan plan = plan_batch(batch, batch.size() < queue.size(), signature_, options_, now);
  if (plan.calls != batch.size()) {
    batch.resize(plan.calls);
    size_ = {};
    for (const Candidate& one : std::span(chosen_).first(plan.calls)) {
      size_ = joined(size_, one.size);
    }
  }
  return plan;
}

BatchPlanner::Candidate BatchPlanner::candidate(QueuePosition position, Call& call) const {
  const Tensors& inputs = call.request.inputs;
  const Padding& padding = options_.padding;
  const auto rows = static_cast<double>(call.weight());
  const double length = std::max(
      pads_ ? longest_padded_input(inputs, padding) : elements_in_largest(inputs) / rows, 1.0);
  const std::int64_t common = pads_ && call.rows != 0 ? padded_length(inputs, padding) : 0;
  const bool may_pad = common != 0 && (padding.max_length == 0 || common <= padding.max_length);
  return {position, &call, {rows, length, rows * length}, may_pad};
}

BatchSize BatchPlanner::joined(const BatchSize& batch, const BatchSize& call) const {
  const double rows = batch.rows + call.rows;
  const double length = std::max(batch.length, call.length);
  return {rows, length, pads_ ? rows * length : batch.elements + call.elements};
}

double BatchPlanner::fair_share(const RequestQueue& queue, std::size_t idle_instances) const {
  if (idle_instances < 2 || !sizes_by_cost_ || !costs_.is_known()) return unlimited;
  double rows_left = static_cast<double>(idle_instances) * signature_.max_batch_size;
  double elements = 0;
  for (auto next = queue.begin(); next != queue.end() && rows_left > 0; ++next) {
    const BatchSize size = candidate(next->first, *next->second).size;
    rows_left -= size.rows;
    elements += size.elements;
  }
  const double worthwhile = costs_.per_element() * elements / costs_.shared(size_.length);
  const double shares = std::min(std::floor(worthwhile), static_cast<double>(idle_instances));
  return shares < 2 ? unlimited : elements / shares;
}

void BatchPlanner::choose_in_order(const RequestQueue& queue) {
  auto next = std::next(queue.begin());
  while (next != queue.end() && try_add(candidate(next->first, *next->second))) ++next;
}

void BatchPlanner::choose_by_length(const RequestQueue& queue) {
  const std::size_t most = std::max(least_window, std::size_t{2} * signature_.max_batch_size);
  window_.clear();
  for (auto next = std::next(queue.begin()); next != queue.end() && window_.size() < most; ++next) {
    window_.push_back(candidate(next->first, *next->second));
  }
  std::ranges::sort(window_, {}, [length = size_.length](const Candidate& one) {
    const QueuePosition& at = one.position;
    return std::tuple(at.level, at.is_delayed, std::abs(one.size.length - length), at.order);
  });
  const Candidate* passed_over = nullptr;
  for (const Candidate& next : window_) {
    if (passed_over != nullptr && !is_same_class(passed_over->position, next.position)) return;
    if (!try_add(next)) passed_over = &next;
  }
}

bool BatchPlanner::try_add(const Candidate& next) {
  const BatchSize after = joined(size_, next.size);
  if (!fits(next, after) || !(is_trial_ ? chosen_.size() == 1 : pays(next.size, after))) {
    return false;
  }
  chosen_.push_back(next);
  size_ = after;
  unpadded_ += next.size.elements;
  return true;
}

bool BatchPlanner::fits(const Candidate& next, const BatchSize& after) const {
  if (after.rows > signature_.max_batch_size) return false;
  const Padding& padding = options_.padding;
  const bool has_padding = pads_ && after.elements > unpadded_ + next.size.elements;
  if (padding.max_tokens != 0 ? after.elements > static_cast<double>(padding.max_tokens)
                              : has_padding && after.elements > default_max_tokens) {
    return false;
  }
  const Candidate& head = chosen_.front();
  const auto padded =
      std::span(padding.inputs).first(head.may_pad && next.may_pad ? padding.inputs.size() : 0);
  return can_share_batch(head.call->request.inputs, next.call->request.inputs, signature_, padded);
}

// Where the measurements leave doubt, calls are not padded, and are joined only in a short batch.
bool BatchPlanner::pays(const BatchSize& call, const BatchSize& after) const {
  if (!costs_.is_known()) {
    return unpadded_ + call.elements >= after.elements * (1 - most_padding_unmeasured);
  }
  const double padding = pads_ ? after.elements - size_.elements - call.elements : 0;
  const double length = std::min(size_.length, call.length);
  const double shared = costs_.shared(length);
  const double error = costs_.shared_error(length);
  const double waste = costs_.per_element() * padding;
  const double all_padding = after.elements - unpadded_ - call.elements;
  const double allowed = (shared - error) * most_padding_measured;
  if (padding > 0 && costs_.per_element() * all_padding >= allowed) return false;
  if (!sizes_by_cost_) return true;
  if (unpadded_ + call.elements / 2 > share_) return false;
  const double time = costs_.time(after);
  return shared + (time < long_batch ? error : -error) - waste >= time * least_saving;
}

}  // namespace pyruntime
