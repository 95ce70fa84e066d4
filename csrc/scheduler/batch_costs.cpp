#include "scheduler/batch_costs.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace pyruntime {
namespace {

constexpr std::size_t fewest_samples = 8;
constexpr std::size_t most_samples = 256;
// What a batch costs besides the time that its worker reports: two messages and two wake-ups.
constexpr double handoff_ns = 50'000;
// A batch counts as at most this many times its estimate. It may have been a first run, say.
constexpr double outlier_ratio = 2;

using Triple = std::array<double, 3>;

double dot(const Triple& one, const Triple& other) {
  return std::inner_product(one.begin(), one.end(), other.begin(), 0.0);
}

Triple cross(const Triple& a, const Triple& b) {
  return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}

// The matrix is symmetric and positive definite.
std::array<Triple, 3> inverted(const std::array<Triple, 3>& rows) {
  std::array result{cross(rows[1], rows[2]), cross(rows[2], rows[0]), cross(rows[0], rows[1])};
  const double determinant = dot(rows[0], result[0]);
  for (Triple& row : result) {
    for (double& value : row) value /= determinant;
  }
  return result;
}

bool differ_widely(double one, double other) { return one >= 2 * other || other >= 2 * one; }

}  // namespace

void BatchCosts::add(const BatchSize& size, Duration took) {
  const Sample sample{size, std::max(static_cast<double>(took.count()), 0.0) + handoff_ns};
  if (samples_.size() < most_samples) samples_.emplace_back();
  samples_[added_++ % most_samples] = sample;

  ++alike_;
  if (differ_widely(size.rows, usual_rows_)) {
    usual_rows_ = size.rows;
    alike_ = 0;
  }
  const std::size_t interval = !is_known_ || added_ < 32 ? 1 : samples_.size() / 32 * 4;
  if (added_ >= fewest_samples && added_ % interval == 0) fit();
}

bool BatchCosts::needs_trial() const {
  return alike_ >= (is_sure_ ? most_samples / 2 - 1 : fewest_samples);
}

// Scaled to about 1, which keeps the fit well conditioned.
BatchCosts::Vector BatchCosts::terms(const BatchSize& size) const {
  return {1, size.length / mean_length_ - 1, size.elements / mean_elements_};
}

// Least squares on relative errors, since noise grows with a batch's time. The first round takes
// them relative to the measured times, and the later ones relative to the round before.
void BatchCosts::fit() {
  double fewest_rows = samples_.front().size.rows;
  double most_rows = fewest_rows;
  double quickest = samples_.front().time;
  BatchSize total;
  for (const auto& [size, time] : samples_) {
    fewest_rows = std::min(fewest_rows, size.rows);
    most_rows = std::max(most_rows, size.rows);
    quickest = std::min(quickest, time);
    total.length += size.length;
    total.elements += size.elements;
  }
  if (!differ_widely(fewest_rows, most_rows)) return;
  const auto count = static_cast<double>(samples_.size());
  mean_length_ = total.length / count;
  mean_elements_ = total.elements / count;

  for (int round = 0; round < 3; ++round) {
    Matrix products{};
    Vector targets{};
    double squares = 0;
    for (const auto& [size, time] : samples_) {
      Vector x = terms(size);
      const double expected = round == 0 ? time : std::max(dot(weights_, x), quickest);
      const double y = std::min(time / expected, outlier_ratio);
      for (double& term : x) term /= expected;
      for (std::size_t i = 0; i < x.size(); ++i) {
        for (std::size_t j = 0; j < x.size(); ++j) products[i][j] += x[i] * x[j];
        targets[i] += x[i] * y;
      }
      squares += y * y;
    }
    // A term that never varies gets no weight, where it would make the matrix singular.
    products[1][1] += products[0][0] * 1e-4;
    products[2][2] *= 1 + 1e-6;
    covariance_ = inverted(products);
    for (std::size_t i = 0; i < weights_.size(); ++i) weights_[i] = dot(covariance_[i], targets);
    const double variance = std::max(squares - dot(weights_, targets), 0.0) / (count - 3);
    for (Vector& row : covariance_) {
      for (double& value : row) value *= variance;
    }
  }
  is_known_ = std::isfinite(dot(weights_, weights_));
  is_sure_ = is_known_ && std::sqrt(covariance_[0][0]) < weights_[0] / 4;
}

double BatchCosts::shared(double length) const {
  return std::max(dot(weights_, terms({.length = length})), handoff_ns);
}

double BatchCosts::per_element() const { return std::max(weights_[2], 0.0) / mean_elements_; }

double BatchCosts::shared_error(double length) const {
  const Vector x = terms({.length = length});
  const double variance = x[0] * dot(covariance_[0], x) + x[1] * dot(covariance_[1], x);
  return std::sqrt(std::max(variance, 0.0));
}

}  // namespace pyruntime
