// Prints JSON's scalars.
#pragma once

#include <charconv>
#include <concepts>
#include <cstddef>
#include <string>
#include <string_view>

namespace pyruntime {

// The space that `print_json` needs. It returns the end of what it wrote.
inline constexpr std::size_t max_printed_size = 32;

char* print_json(char* out, bool flag);

// The fewest digits that read back as the same double, and never in the form of an integer.
// What is not finite becomes NaN, Infinity or -Infinity.
char* print_json(char* out, double number);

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
void put_json(std::string& out, std::string_view string);

}  // namespace pyruntime
