// Reads InferTensorContents: an input's elements as typed protobuf lists.
#pragma once

#include <string_view>

#include "core/tensor.h"

namespace pyruntime {

// The elements in `input`, an InferInputTensor of this type and shape.
BufferRef read_typed_contents(std::string_view input, DataType type, const Shape& shape,
                              Storage& storage);

}  // namespace pyruntime
