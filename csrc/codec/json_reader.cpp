#include "codec/json_reader.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

#include "base/utf8.h"
#include "codec/request_rules.h"

namespace pyruntime {

bool JsonReader::try_read(bool& flag) {
  flag = peek() == 't';
  return try_word(flag ? "true" : "false");
}

bool JsonReader::try_any_double(double& number) {
  if (!starts_with_digits()) return try_non_finite(number);
  const auto [stop, error] = std::from_chars(at_, end_, number);
  if (error != std::errc{}) return try_underflow(number);
  at_ = stop;
  return true;
}

bool JsonReader::try_non_finite(double& number) {
  using Limits = std::numeric_limits<double>;
  if (try_word("NaN") || try_word("-NaN")) {
    number = Limits::quiet_NaN();
  } else if (try_word("Infinity") || try_word("Inf")) {
    number = Limits::infinity();
  } else if (try_word("-Infinity") || try_word("-Inf")) {
    number = -Limits::infinity();
  } else {
    return false;
  }
  return true;
}

// For a number out of a double's range: one too small is zero, and one too large is refused.
bool JsonReader::try_underflow(double& number) {
  // `from_chars` copies a long double's text, so it is shown no more than this number.
  const char* stop = std::from_chars(at_, end_, number).ptr;
  long double wide = 0;
  if (std::from_chars(at_, stop, wide).ec != std::errc{} || std::abs(wide) > 1) return false;
  number = static_cast<double>(wide);
  at_ = stop;
  return true;
}

std::string_view JsonReader::read_string(std::string& scratch, std::string_view expected) {
  expect('"', expected);
  const std::string_view plain = read_plain_run();
  if (try_word("\"")) return plain;
  scratch = plain;
  do {
    read_escape(scratch);
    scratch += read_plain_run();
  } while (!try_word("\""));
  return scratch;
}

// Stops at a quote or a backslash.
std::string_view JsonReader::read_plain_run() {
  const char* first = at_;
  at_ = std::find_if(at_, end_,
                     [](unsigned char byte) { return byte == '"' || byte == '\\' || byte < ' '; });
  if (at_ == end_) fail("a closing quote");
  if (*at_ != '"' && *at_ != '\\') fail("an escape in place of a string's control character");
  return {first, at_};
}

void JsonReader::read_escape(std::string& out) {
  constexpr std::string_view letters = "\"\\/bfnrt";
  constexpr std::string_view meanings = "\"\\/\b\f\n\r\t";
  if (const auto index = remaining() > 1 ? letters.find(at_[1]) : std::string_view::npos;
      index != std::string_view::npos) {
    out += meanings[index];
    at_ += 2;
    return;
  }

  const JsonReader escape = *this;
  const auto unit = try_code_unit();
  if (!unit) fail(R"(an escape such as \n or \u00e9)");
  if (*unit < 0xD800 || *unit > 0xDFFF) {
    append_utf8(out, *unit);
    return;
  }
  const char32_t low = try_code_unit().value_or(0);
  if (*unit >= 0xDC00 || low < 0xDC00 || low > 0xDFFF) escape.fail("a whole surrogate pair");
  append_utf8(out, 0x10000 + ((*unit - 0xD800) << 10 | (low - 0xDC00)));
}

std::optional<char32_t> JsonReader::try_code_unit() {
  constexpr std::size_t size = 6;  // \uXXXX
  if (remaining() < size || at_[0] != '\\' || at_[1] != 'u') return std::nullopt;
  std::uint16_t unit = 0;
  if (std::from_chars(at_ + 2, at_ + size, unit, 16).ptr != at_ + size) return std::nullopt;
  at_ += size;
  return unit;
}

void JsonReader::skip_scalar(std::string& scratch) {
  double number = 0;
  bool flag = false;
  if (!try_read(number) && !try_read(flag) && !try_null()) read_string(scratch, "a value");
}

void JsonReader::skip_value() {
  std::string closers;  // of the arrays and objects that are open
  std::string scratch;
  while (true) {
    if (closers.ends_with('}')) read_key(scratch);
    if (const char opener = peek(); opener == '[' || opener == '{') {
      if (closers.size() == max_depth) fail_too_deep();
      ++at_;
      closers += opener == '[' ? ']' : '}';
      if (peek() != closers.back()) continue;
    } else {
      skip_scalar(scratch);
    }
    while (!closers.empty() && !try_symbol(',')) {
      expect(closers.back(), closers.back() == ']' ? "',' or ']'" : "',' or '}'");
      closers.pop_back();
    }
    if (closers.empty()) return;
  }
}

void JsonReader::skim_value() {
  if (peek() == '[') {
    // A member that holds only numbers ends before the next key, or before its object does.
    std::string_view span(at_, end_);
    span = span.substr(0, span.find('"'));
    span = span.substr(0, span.find('}'));
    span = span.substr(0, span.rfind(']') + 1);
    const bool is_flat = span.find('[', 1) == std::string_view::npos;
    if (!span.empty() &&
        (is_flat || std::ranges::count(span, '[') == std::ranges::count(span, ']'))) {
      at_ += span.size();
      return;
    }
  }
  skip_value();
}

void JsonReader::fail(std::string_view expected) const {
  constexpr std::size_t longest = 32;
  std::string_view found = std::string_view(at_, end_).substr(0, longest);
  found = found.substr(0, found.find_first_of(",]} \n\r\t", 1));
  const std::string shown = found.empty() ? "the end" : quoted_text(found);
  refuse("expected ", expected, ", got ", shown, " at byte ", offset(), " of the JSON");
}

void JsonReader::fail_too_deep() const {
  refuse("the JSON nests more than ", max_depth, " deep at byte ", offset());
}

}  // namespace pyruntime
