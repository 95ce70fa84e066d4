// The mark of a tensor whose JSON held what its datatype cannot: see codec/loose_elements.h.
#pragma once

#include <algorithm>
#include <string_view>

#include "core/tensor.h"

namespace pyruntime {

// A parameter, whose value is the content type that the tensor was sent with, or empty.
inline constexpr std::string_view sent_as = "sent_as";

inline bool is_loose(const Tensor& tensor) {
  return std::ranges::count(tensor.parameters, sent_as, &Parameter::name) != 0;
}

}  // namespace pyruntime
