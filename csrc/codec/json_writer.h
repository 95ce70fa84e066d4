// Prints JSON's scalars.
#pragma once

#include <algorithm>
#include <charconv>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <string>
#include <string_view>

#include "codec/number_printer.h"

namespace pyruntime {

inline char* print_word(char* out, std::string_view word) {
  return std::ranges::copy(word, out).out;
}

inline bool needs_json_escape(unsigned char byte) {
  return byte == '"' || byte == '\\' || byte < ' ';
}

inline void put_json_escape(std::string& out, char byte) {
  constexpr std::string_view meanings = "\"\\\b\f\n\r\t";
  constexpr std::string_view letters = "\"\\bfnrt";
  constexpr std::string_view digits = "0123456789ABCDEF";
  out += '\\';
  if (const auto index = meanings.find(byte); index != std::string_view::npos) {
    out += letters[index];
  } else {
    out += "u00";
    out += digits[byte >> 4];
    out += digits[byte & 0xF];
  }
}

// Each `print_json` needs `max_printed_size` bytes, and returns the end of what it wrote.
inline char* print_json(char* out, bool flag) { return print_word(out, flag ? "true" : "false"); }

// The fewest digits that read back as the same double, and never in the form of an integer.
// What is not finite becomes NaN, Infinity or -Infinity.
inline char* print_any_number(char* out, double number) {
  if (std::isnan(number)) return print_word(out, "NaN");
  if (std::isinf(number)) return print_word(out, number > 0 ? "Infinity" : "-Infinity");
  char* const limit = out + max_printed_size;
  const double size = std::abs(number);
  if (size != 0 && (size < 1e-6 || size >= 1e21)) {
    return std::to_chars(out, limit, number, std::chars_format::scientific).ptr;
  }
  char* const stop = std::to_chars(out, limit, number, std::chars_format::fixed).ptr;
  return std::find(out, stop, '.') == stop ? print_word(stop, ".0") : stop;
}

// The same text, sooner. `digits` are the number's.
[[gnu::always_inline]] inline char* print_json(char* out, double number,
                                               const decimal::Digits& digits) {
  if (digits.lead == 0 && number != 0) return print_any_number(out, number);
  *out = '-';
  out += std::signbit(number) ? 1 : 0;
  return digits.lead == 0 ? print_word(out, "0.0") : decimal::print(out, digits);
}

inline char* print_json(char* out, double number) {
  return print_json(out, number, decimal::digits_of(decimal::shortest(number)));
}

template <std::integral T>
char* print_json(char* out, T number) {
  return std::to_chars(out, out + max_printed_size, number).ptr;
}

template <typename T>
  requires std::integral<T> || std::floating_point<T>
void put_json(std::string& out, T value) {
  char printed[max_printed_size];
  out.append(printed, print_json(printed, value));
}

// `string` must be UTF-8.
inline void put_json(std::string& out, std::string_view string) {
  out += '"';
  while (true) {
    const auto plain = std::ranges::find_if(string, needs_json_escape) - string.begin();
    out.append(string, 0, static_cast<std::size_t>(plain));
    string.remove_prefix(static_cast<std::size_t>(plain));
    if (string.empty()) break;
    put_json_escape(out, string.front());
    string.remove_prefix(1);
  }
  out += '"';
}

}  // namespace pyruntime
