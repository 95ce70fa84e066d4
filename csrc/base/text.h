// Concatenates strings and integers, mostly for error messages.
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

// The `name` of each item, as "'a', 'b'", or "none".
std::string quoted_names(const auto& items) {
  std::string out;
  for (const auto& item : items) out += text(out.empty() ? "'" : ", '", item.name, "'");
  return out.empty() ? "none" : out;
}

}  // namespace pyruntime
