// Builds error messages.
#pragma once

#include <concepts>
#include <string>
#include <string_view>

namespace pyruntime {

inline void append_text(std::string& out, std::string_view part) { out += part; }
void append_text(std::string& out, std::integral auto part) { out += std::to_string(part); }

// Joins strings and integers: `text("expected ", 4, " bytes")`.
template <typename... Parts>
std::string text(const Parts&... parts) {
  std::string out;
  (append_text(out, parts), ...);
  return out;
}

}  // namespace pyruntime
