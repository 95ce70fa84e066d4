// What a model's batches cost, learned from the times of its recent ones.
//
// A batch is taken to cost a shared part, which is paid once for each run and may grow with the
// length, plus a price for each element. A tree model is nearly all shared part, and a transformer
// on a CPU nearly none. A recurrent model on a GPU has a shared part for each step of the length.
#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include "base/time.h"

namespace pyruntime {

struct BatchSize {
  double rows = 0;
  double length = 0;    // of its longest row: in tokens if the model pads, or else in elements
  double elements = 0;  // in all rows, with any padding
};

// Estimates are in nanoseconds, and mean nothing until `is_known`.
class BatchCosts {
 public:
  void add(const BatchSize& size, Duration took);

  // Whether it has seen enough batches, with different numbers of rows.
  bool is_known() const { return is_known_; }

  double time(const BatchSize& size) const {
    return shared(size.length) + per_element() * size.elements;
  }
  // What is saved by running two requests of this length as one.
  double shared(double length) const;
  double per_element() const;
  // The standard error of `shared`, from the noise in the measurements.
  double shared_error(double length) const;

  // Batches that are all alike say nothing about other ones, so one should differ now and then.
  bool needs_trial() const;
  void on_trial() { alike_ = 0; }

 private:
  using Vector = std::array<double, 3>;
  using Matrix = std::array<Vector, 3>;
  struct Sample {
    BatchSize size;
    double time;
  };

  void fit();
  Vector terms(const BatchSize& size) const;

  std::vector<Sample> samples_;  // a ring, once it is full
  std::size_t added_ = 0;
  std::size_t alike_ = 0;  // batches in a row that have had about `usual_rows_`
  double usual_rows_ = 0;

  bool is_known_ = false;
  bool is_sure_ = false;  // the shared part is well above its error
  double mean_length_ = 1;
  double mean_elements_ = 1;
  Vector weights_{};  // of the `terms`
  Matrix covariance_{};
};

}  // namespace pyruntime
