// Parses and writes the W3C `traceparent` header: https://www.w3.org/TR/trace-context/
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace pyruntime {

using SpanId = std::uint64_t;
using TraceId = std::array<std::uint64_t, 2>;

struct TraceParent {
  TraceId trace{};
  SpanId span = 0;
  bool is_sampled = true;  // the sender may have recorded its own span
};

// Nothing for an invalid header, which the standard says to ignore.
std::optional<TraceParent> parse_traceparent(std::string_view header);
std::string traceparent_text(const TraceParent& parent);

std::string hex_text(SpanId id);
std::string hex_text(const TraceId& id);

}  // namespace pyruntime
