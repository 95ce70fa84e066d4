#include "trace/traceparent.h"

#include <charconv>

#include "base/text.h"

namespace pyruntime {
namespace {

constexpr std::string_view hex_digits = "0123456789abcdef";
constexpr std::string_view layout = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
constexpr std::size_t word_digits = 16;

std::uint64_t word_at(std::string_view header, std::size_t offset) {
  const std::string_view digits = header.substr(offset, word_digits);
  std::uint64_t word = 0;
  std::from_chars(digits.begin(), digits.end(), word, 16);
  return word;
}

}  // namespace

std::optional<TraceParent> parse_traceparent(std::string_view header) {
  header = header.substr(0, header.find_last_not_of(" \t") + 1);
  if (header.size() < layout.size() || header.starts_with("ff")) return std::nullopt;
  for (std::size_t i = 0; i < layout.size(); ++i) {
    const bool is_hex = hex_digits.find(header[i]) != std::string_view::npos;
    if (layout[i] == '-' ? header[i] != '-' : !is_hex) return std::nullopt;
  }
  // Later versions may add fields.
  const std::string_view rest = header.substr(layout.size());
  if (!rest.empty() && (header.starts_with("00") || rest.front() != '-')) return std::nullopt;

  const TraceParent parent{{word_at(header, 3), word_at(header, 19)},
                           word_at(header, 36),
                           (hex_digits.find(header[layout.size() - 1]) & 1U) != 0};
  if (parent.trace == TraceId{} || parent.span == 0) return std::nullopt;
  return parent;
}

std::string traceparent_text(const TraceParent& parent) {
  return text("00-", hex_text(parent.trace), "-", hex_text(parent.span),
              parent.is_sampled ? "-01" : "-00");
}

std::string hex_text(SpanId id) {
  std::string digits(word_digits, '0');
  for (auto digit = digits.rbegin(); id != 0; id /= 16) *digit++ = hex_digits[id % 16];
  return digits;
}

std::string hex_text(const TraceId& id) { return hex_text(id[0]) + hex_text(id[1]); }

}  // namespace pyruntime
