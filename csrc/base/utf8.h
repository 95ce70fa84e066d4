// Validates and writes UTF-8, for the codecs and traces.
#pragma once

#include <string>
#include <string_view>

namespace pyruntime {

// As strict as Python's decoder: no overlong form, no surrogate, nothing above U+10FFFF.
bool is_utf8(std::string_view bytes);

void append_utf8(std::string& out, char32_t code_point);

constexpr std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view mark = "\xEF\xBB\xBF";
  return text.starts_with(mark) ? text.substr(mark.size()) : text;
}

}  // namespace pyruntime
