// Walks JSON text without building a tree. NaN, Inf and Infinity count as numbers.
#pragma once

#include <charconv>
#include <concepts>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "codec/elements.h"
#include "codec/number_parser.h"

namespace pyruntime {

constexpr bool is_digit(char symbol) { return symbol >= '0' && symbol <= '9'; }

// Each read skips the whitespace before it, and throws Error if the text is not what was asked for.
// A `try_` read instead reports that, and consumes nothing. A copy is a bookmark.
class JsonReader {
 public:
  static constexpr std::size_t max_depth = 100;

  explicit JsonReader(std::string_view json)
      : start_(json.data()), at_(start_), end_(start_ + json.size()) {}

  std::size_t offset() const { return static_cast<std::size_t>(at_ - start_); }
  std::size_t remaining() const { return static_cast<std::size_t>(end_ - at_); }
  std::string_view read_since(const JsonReader& bookmark) const { return {bookmark.at_, at_}; }

  // The first character of what comes next, or NUL at the end.
  char peek() {
    for (; at_ != end_; ++at_) {
      if (*at_ > ' ' || (*at_ != ' ' && *at_ != '\n' && *at_ != '\r' && *at_ != '\t')) return *at_;
    }
    return '\0';
  }
  bool try_symbol(char symbol) {
    if (peek() != symbol) return false;
    ++at_;
    return true;
  }
  void expect(char symbol, std::string_view expected) {
    if (!try_symbol(symbol)) fail(expected);
  }
  void expect_end() {
    peek();
    if (at_ != end_) fail("the end of the JSON");
  }
  std::string_view unread() const { return {at_, end_}; }
  // Passes over bytes that the caller has read from `unread`.
  void skip(std::size_t size) { at_ += size; }

  bool try_null() { return peek() == 'n' && try_word("null"); }
  bool try_read(bool& flag);

  // Takes no fraction or exponent, even where the number is whole.
  template <std::integral T>
  bool try_read(T& number) {
    if (try_short_number(number)) return true;
    if (!starts_with_digits()) return false;
    const auto [stop, error] = std::from_chars(at_, end_, number);
    if (error != std::errc{}) return false;
    if (stop != end_ && (*stop == '.' || *stop == 'e' || *stop == 'E')) return false;
    at_ = stop;
    return true;
  }

  bool try_read(double& number) { return try_short_number(number) || try_any_double(number); }

  // Rounds twice, as does a client that parses to a double and stores a float.
  bool try_read(float& number) { return try_short_number(number) || try_narrowed(number); }

  template <int fraction_bits>
  bool try_read(Half<fraction_bits>& number) {
    return try_narrowed(number);
  }

  // Says which elements of this type could have come next.
  template <typename T>
  std::string expected_element(DataType type) const {
    JsonReader ahead = *this;
    const bool needs_range = std::is_integral_v<T> || ahead.starts_with_digits();
    return text(needs_range ? element_range<T>() : "a number", " for ", name_of(type));
  }

  // The string's bytes, which are not checked to be UTF-8. They may be kept in `scratch`.
  std::string_view read_string(std::string& scratch, std::string_view expected = "a string");

  // Calls `read_member` with each key, and it must consume the value.
  template <typename ReadMember>
  void read_object(std::string_view expected, ReadMember read_member) {
    expect('{', expected);
    if (try_symbol('}')) return;
    std::string scratch;
    do {
      read_member(read_key(scratch));
    } while (try_symbol(','));
    expect('}', "',' or '}'");
  }

  template <typename ReadItem>
  void read_array(std::string_view expected, ReadItem read_item) {
    expect('[', expected);
    if (try_symbol(']')) return;
    do {
      read_item();
    } while (try_symbol(','));
    expect(']', "',' or ']'");
  }

  // Calls `read_leaf` for all that is not an array, in an array of arrays to any pattern.
  template <typename ReadLeaf>
  void read_flattened(std::string_view expected, ReadLeaf read_leaf) {
    if (peek() != '[') fail(expected);
    std::size_t depth = 0;
    while (true) {
      if (try_symbol('[')) {
        if (++depth > max_depth) fail_too_deep();
        if (peek() != ']') continue;
      } else {
        read_leaf();
      }
      while (!try_symbol(',')) {
        expect(']', "',' or ']'");
        if (--depth == 0) return;
      }
    }
  }

  void skip_value();
  // Like `skip_value`, but passes over an array of numbers quickly, without checking its syntax.
  void skim_value();

  // Says what was expected here, and what is here instead.
  [[noreturn]] void fail(std::string_view expected) const;

 private:
  // Whether a number starts here. It rules out what `from_chars` takes and JSON does not.
  bool starts_with_digits() {
    const bool is_negative = peek() == '-';
    const char* first = at_ + (is_negative ? 1 : 0);
    const char* stop = first;
    while (stop != end_ && is_digit(*stop)) ++stop;
    if (stop == first || (*first == '0' && stop - first > 1)) return false;
    return stop == end_ || *stop != '.' || (stop + 1 != end_ && is_digit(stop[1]));
  }

  template <typename T>
  bool try_short_number(T& number) {
    peek();
    const char* const stop =
        end_ - at_ >= number_lookahead ? parse_short_number(at_, number) : nullptr;
    if (stop != nullptr) at_ = stop;
    return stop != nullptr;
  }

  template <typename T>
  bool try_narrowed(T& number) {
    const char* const first = at_;
    if (double wide = 0; try_read(wide) && try_round(wide, number)) return true;
    at_ = first;
    return false;
  }

  bool try_word(std::string_view word) {
    if (!std::string_view(at_, end_).starts_with(word)) return false;
    at_ += word.size();
    return true;
  }
  bool try_any_double(double& number);
  bool try_non_finite(double& number);
  bool try_underflow(double& number);
  std::string_view read_key(std::string& scratch) {
    const std::string_view key = read_string(scratch, "a key in double quotes");
    expect(':', "':'");
    return key;
  }
  std::string_view read_plain_run();
  void read_escape(std::string& out);
  std::optional<char32_t> try_code_unit();
  void skip_scalar(std::string& scratch);
  [[noreturn]] void fail_too_deep() const;

  const char* start_;
  const char* at_;
  const char* end_;
};

}  // namespace pyruntime
