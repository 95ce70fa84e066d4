// A raw binary request, whose body is one tensor's bytes and nothing else.
#pragma once

#include "core/model.h"

namespace pyruntime {

// Gives `input`, which has only its bytes, the name, type and shape that the model's signature
// implies. Throws Error if it implies none.
void describe_raw_input(Tensor& input, const Model& model, Storage& storage);

}  // namespace pyruntime
