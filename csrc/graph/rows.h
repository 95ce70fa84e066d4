// Putting requests' tensors together by their first dimension, and taking a response's apart.
#pragma once

#include <span>
#include <vector>

#include "core/tensor.h"

namespace pyruntime {

bool has_rows(const Tensor& tensor);

// In all but their first dimension. Both have rows.
bool are_alike(const Tensor& one, const Tensor& other);

// The parts are alike, and on the host.
Tensor concatenate_rows(std::span<const Tensor* const> parts);

// Copies, so that no part keeps or shows the others' bytes. `counts` add up to the tensor's rows.
Tensors split_rows(const Tensor& whole, std::span<const std::int64_t> counts);

}  // namespace pyruntime
