// Parses and writes the W3C `traceparent` header: https://www.w3.org/TR/trace-context/
#pragma once

#include <array>
#include <charconv>
#include <cstdint>
#include <optional>

#include "base/text.h"

namespace pyruntime {

using SpanId = std::uint64_t;
using TraceId = std::array<std::uint64_t, 2>;

struct TraceParent {
  TraceId trace{};
  SpanId span = 0;
  bool is_sampled = true;  // the sender may have recorded its own span
};

// Nothing for an invalid header, which the standard says to ignore.
inline std::optional<TraceParent> parse_traceparent(std::string_view header) {
  constexpr std::string_view layout = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
  header = header.substr(0, header.find_last_not_of(" \t") + 1);
  if (header.size() < layout.size() || header.starts_with("ff")) return std::nullopt;
  for (std::size_t i = 0; i < layout.size(); ++i) {
    const bool is_hex =
        (header[i] >= '0' && header[i] <= '9') || (header[i] >= 'a' && header[i] <= 'f');
    if (layout[i] == '-' ? header[i] != '-' : !is_hex) return std::nullopt;
  }
  // Later versions may add fields.
  const std::string_view rest = header.substr(layout.size());
  if (!rest.empty() && (header.starts_with("00") || rest.front() != '-')) return std::nullopt;

  const auto field = [&](std::size_t offset, std::size_t digits) {
    std::uint64_t number = 0;
    std::from_chars(&header[offset], &header[offset] + digits, number, 16);
    return number;
  };
  const TraceParent parent{{field(3, 16), field(19, 16)}, field(36, 16), (field(53, 2) & 1U) != 0};
  if (parent.trace == TraceId{} || parent.span == 0) return std::nullopt;
  return parent;
}

inline std::string hex_text(SpanId id) {
  std::string digits(16, '0');
  for (auto digit = digits.rbegin(); id != 0; id /= 16) *digit++ = "0123456789abcdef"[id % 16];
  return digits;
}

inline std::string hex_text(const TraceId& id) { return hex_text(id[0]) + hex_text(id[1]); }

inline std::string traceparent_text(const TraceParent& parent) {
  return text("00-", hex_text(parent.trace), "-", hex_text(parent.span),
              parent.is_sampled ? "-01" : "-00");
}

}  // namespace pyruntime
