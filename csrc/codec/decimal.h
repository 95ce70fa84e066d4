// A fast path for parsing the plain decimals that fill most JSON tensors. JsonReader tries it
// before `std::from_chars`.
#pragma once

namespace pyruntime {

// Reads a plain decimal such as -0.25 as the float that parsing a double and narrowing it gives,
// only sooner. Returns the number's end, or null if it must be left to a full parser:
// it has an exponent or more than 19 significant digits, is not JSON, or is too close to call.
const char* read_plain_float(const char* at, const char* end, float& number);

}  // namespace pyruntime
