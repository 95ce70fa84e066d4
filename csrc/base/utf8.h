// Validates and writes UTF-8, for the codecs and traces.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <string>
#include <string_view>

namespace pyruntime {

// The lowest code point that takes one, two and three continuation bytes.
inline constexpr std::array<char32_t, 3> utf8_lowest{0x80, 0x800, 0x10000};

// As strict as Python's decoder: no overlong form, no surrogate, nothing above U+10FFFF.
inline bool is_utf8(std::string_view bytes) {
  for (std::size_t at = 0; at < bytes.size();) {
    const auto lead = static_cast<unsigned char>(bytes[at++]);
    if (lead < 0x80) continue;
    const auto more = static_cast<std::size_t>(std::countl_one(lead)) - 1;
    if (more < 1 || more > utf8_lowest.size() || more > bytes.size() - at) return false;
    char32_t point = lead & (0x3FU >> more);
    for (const char byte : bytes.substr(at, more)) {
      if ((byte & 0xC0) != 0x80) return false;
      point = point << 6 | (byte & 0x3F);
    }
    at += more;
    const bool is_surrogate = point >= 0xD800 && point <= 0xDFFF;
    if (point < utf8_lowest[more - 1] || point > 0x10FFFF || is_surrogate) return false;
  }
  return true;
}

inline void append_utf8(std::string& out, char32_t code_point) {
  std::size_t more = 0;
  while (more < utf8_lowest.size() && code_point >= utf8_lowest[more]) ++more;
  const unsigned marker = more == 0 ? 0 : 0xFF80U >> more;
  out += static_cast<char>(marker | code_point >> (6 * more));
  while (more-- > 0) out += static_cast<char>(0x80 | (code_point >> (6 * more) & 0x3F));
}

constexpr std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view mark = "\xEF\xBB\xBF";
  return text.starts_with(mark) ? text.substr(mark.size()) : text;
}

}  // namespace pyruntime
