// RFC 4648's base64, for bytes that JSON cannot hold.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "codec/request_rules.h"

namespace pyruntime {

inline constexpr std::string_view base64_alphabet =
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";

inline std::uint32_t base64_digit(char symbol) {
  if (symbol >= 'A' && symbol <= 'Z') return static_cast<std::uint32_t>(symbol - 'A');
  if (symbol >= 'a' && symbol <= 'z') return static_cast<std::uint32_t>(symbol - 'a') + 26;
  if (symbol >= '0' && symbol <= '9') return static_cast<std::uint32_t>(symbol - '0') + 52;
  if (symbol == '+' || symbol == '-') return 62;
  if (symbol == '/' || symbol == '_') return 63;
  refuse("base64 has no character ", quoted_text({&symbol, 1}));
}

inline void append_base64(std::string& out, std::string_view bytes) {
  std::uint32_t bits = 0;
  unsigned count = 0;
  for (const char byte : bytes) {
    bits = bits << 8U | static_cast<std::uint8_t>(byte);
    for (count += 8; count >= 6; count -= 6) out += base64_alphabet[bits >> (count - 6) & 63U];
  }
  if (count != 0) out += base64_alphabet[bits << (6 - count) & 63U];
  out.append((3 - bytes.size() % 3) % 3, '=');
}

// Takes the URL-safe alphabet too, and needs no padding. Throws Error for anything else.
inline std::string decode_base64(std::string_view encoded) {
  while (encoded.ends_with('=')) encoded.remove_suffix(1);
  if (encoded.size() % 4 == 1) refuse("the base64 is cut short");
  std::string bytes;
  std::uint32_t bits = 0;
  unsigned count = 0;
  for (const char symbol : encoded) {
    bits = bits << 6U | base64_digit(symbol);
    if (count += 6; count >= 8) {
      count -= 8;
      bytes += static_cast<char>(bits >> count);
    }
  }
  return bytes;
}

}  // namespace pyruntime
