// The classification extension: an output's highest values, as text.
#pragma once

#include <cstdint>

#include "core/signature.h"

namespace pyruntime {

// Turns `scores` into BYTES elements "value:index[:label]", at most `classes` for each row if it
// `has_rows`, or else for the whole of it. The lower index wins a tie, and NaN comes last. Throws
// Error for a tensor that is not numeric. `labels` may be null.
void classify(Tensor& scores, bool has_rows, std::uint64_t classes, const Labels* labels);

}  // namespace pyruntime
