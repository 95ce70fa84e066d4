// Checks and writes UTF-8.
#pragma once

#include <string>
#include <string_view>

namespace pyruntime {

// As strict as Python's decoder: no overlong form, no surrogate, nothing above U+10FFFF.
bool is_utf8(std::string_view bytes);

void append_utf8(std::string& out, char32_t code_point);

}  // namespace pyruntime
