#include "codec/json_reader.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "base/utf8.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

// Those that a double holds exactly.
constexpr std::array<double, 23> powers_of_ten{1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                               1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                               1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

constexpr std::uint64_t in_each_byte(std::uint8_t byte) { return 0x0101010101010101U * byte; }

// This and the next append to `digits`, and stop early if it would pass 19 figures.
const char* take_digits(const char* at, const char* end, std::uint64_t& digits) {
  for (; at != end && is_digit(*at) && digits < 1'000'000'000'000'000'000; ++at) {
    digits = digits * 10 + static_cast<std::uint64_t>(*at - '0');
  }
  return at;
}

const char* take_digits_by_eight(const char* at, const char* end, std::uint64_t& digits) {
  for (; end - at >= 8 && digits < 100'000'000'000; at += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, at, sizeof word);
    word ^= in_each_byte('0');
    if (((word | (word + in_each_byte(6))) & in_each_byte(0xF0)) != 0) break;  // a byte above 9
    // Join neighbours into numbers of two, four and eight digits. The first is in the low byte.
    word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF;
    word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF;
    digits = digits * 100'000'000 + ((word * 10'000 + (word >> 32)) & 0xFFFFFFFF);
  }
  return at;
}

// Whether a few units in a double's last place could change the float that it rounds to.
bool is_near_midpoint(double value) {
  constexpr std::uint64_t float_step = 1 << 29;  // a double has 29 more bits
  constexpr std::uint64_t margin = 8;
  const std::uint64_t dropped = std::bit_cast<std::uint64_t>(value) % float_step;
  return dropped - (float_step / 2 - margin) <= 2 * margin;
}

}  // namespace

bool JsonReader::try_read(bool& flag) {
  flag = peek() == 't';
  return try_word(flag ? "true" : "false");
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

const char* read_plain_float(const char* at, const char* end, float& number) {
  const bool is_negative = at != end && *at == '-';
  const char* const whole = at + (is_negative ? 1 : 0);
  std::uint64_t digits = 0;
  at = take_digits(whole, end, digits);
  if (at == whole || (*whole == '0' && at - whole > 1)) return nullptr;

  std::size_t places = 0;
  if (at != end && *at == '.') {
    const char* const fraction = at + 1;
    at = take_digits(take_digits_by_eight(fraction, end, digits), end, digits);
    places = static_cast<std::size_t>(at - fraction);
    if (places == 0 || places >= powers_of_ten.size()) return nullptr;
  }
  if (at != end && (is_digit(*at) || *at == 'e' || *at == 'E')) return nullptr;

  // Rounded twice, this is within three units in the last place of the nearest double.
  const double estimate = static_cast<double>(digits) / powers_of_ten[places];
  if (is_near_midpoint(estimate)) return nullptr;
  number = static_cast<float>(is_negative ? -estimate : estimate);
  return at;
}

}  // namespace pyruntime
