// Fast paths for reading the numbers that fill most JSON tensors.
//
// Each returns the number's end, and gives exactly what `std::from_chars` would. It returns null
// for all that it leaves to a full parser, which includes whatever is not a JSON number. Each may
// read `number_lookahead` bytes from `at`, however short the number is.
#pragma once

#include <algorithm>
#include <concepts>
#include <limits>

#include "codec/decimal_digits.h"

namespace pyruntime {

inline constexpr std::ptrdiff_t number_lookahead = 48;

namespace decimal {

// A power of ten, rounded down to `significand` * 2^`exponent` with the significand's top bit set.
struct BinaryPower {
  std::uint64_t significand;
  int exponent;
};

// These cover a float's range, at any number of digits.
inline constexpr int min_read_power = -54;
inline constexpr int max_read_power = 38;

inline constexpr auto binary_powers = [] {
  std::array<BinaryPower, max_read_power - min_read_power + 1> powers{};
  for (int power = min_read_power; power <= max_read_power; ++power) {
    Wide fives = 1;
    for (int i = 0; i < std::max(power, -power); ++i) fives *= 5;
    Wide value = power >= 0 ? fives : 0;
    int exponent = power;
    for (; value >> 64 != 0; ++exponent) value >>= 1;
    // For a negative power, this is the long division of 1 by `fives`.
    for (Wide rest = power >= 0 ? 0 : 1; value >> 63 == 0; --exponent) {
      rest *= 2;
      value = value * 2 + rest / fives;
      rest %= fives;
    }
    powers[power - min_read_power] = {static_cast<std::uint64_t>(value), exponent};
  }
  return powers;
}();

// Finds the bits of the double nearest to `digits` * 10^`power`, by the method of Eisel and Lemire
// with one multiplication. False if that is too close to call.
inline bool try_nearest_double(std::uint64_t digits, int power, std::uint64_t& bits) {
  if (power < min_read_power || power > max_read_power) return false;
  const auto [significand, exponent] = binary_powers[power - min_read_power];
  const int zeros = std::countl_zero(digits | 1);
  // The true product is less than two units above this.
  auto product = static_cast<std::uint64_t>(Wide{digits << zeros} * significand >> 64);
  const auto is_short = static_cast<int>(~product >> 63);
  product <<= is_short;
  constexpr std::uint64_t half = 1 << 10;  // of the 11 bits that a double drops
  if ((product - (half - 3)) % (2 * half) <= 3) return false;
  // The leading 1 carries into the exponent, as does rounding up.
  const std::uint64_t biased = static_cast<unsigned>(exponent - zeros - is_short + 127 + 1022);
  bits = digits == 0 ? 0 : (biased << 52) + (((product >> 10) + 1) >> 1);
  return true;
}

// A number's text, taken apart.
struct Parts {
  std::uint64_t is_negative;
  std::uint64_t whole;
  const char* fraction;
  unsigned places;  // the digits at `fraction`
  int exponent;
};

// Returns the end of a number that has up to 8 digits before its point, and 31 characters before
// its exponent.
[[gnu::always_inline]] inline const char* take_apart(const char* at, Parts& parts) {
  parts.is_negative = *at == '-' ? 1 : 0;
  // The lengths come from one mask, so that the next number can begin while this one is converted.
  const std::uint64_t stops = (find_non_digits(at) ^ parts.is_negative) | std::uint64_t{3} << 32;
  const auto point = static_cast<unsigned>(std::countr_zero(stops));
  const unsigned whole_length = point - static_cast<unsigned>(parts.is_negative);
  const char* const first = at + parts.is_negative;
  parts.whole = *first & 0x0F;
  if (whole_length != 1) {
    if (whole_length == 0 || whole_length > 8 || parts.whole == 0) return nullptr;
    parts.whole = read_digits(first, whole_length);
  }

  unsigned end = point;
  parts.fraction = at + point + 1;
  parts.places = 0;
  if (at[point] == '.') {
    end = static_cast<unsigned>(std::countr_zero(stops & (stops - 1)));
    parts.places = end - point - 1;
    if (parts.places == 0 || end >= 32) return nullptr;
  }

  parts.exponent = 0;
  if ((at[end] | 0x20) == 'e') [[unlikely]] {
    const char sign = at[end + 1];
    end += sign == '-' || sign == '+' ? 2 : 1;
    const auto length = static_cast<unsigned>(std::countr_zero(flag_non_digits(at + end))) / 8;
    if (length == 0 || length > 3) return nullptr;
    const auto size = static_cast<int>(read_digits(at + end, length));
    parts.exponent = sign == '-' ? -size : size;
    end += length;
  }
  return at + end;
}

}  // namespace decimal

// It takes up to 19 significant digits.
[[gnu::always_inline]] inline const char* parse_short_number(const char* at, double& number) {
  using namespace decimal;
  Parts parts;  // NOLINT(*-member-init)
  const char* const end = take_apart(at, parts);
  if (end == nullptr) return nullptr;
  std::uint64_t digits = parts.whole;
  if (parts.places > 8) {
    digits = digits * powers_of_ten[8] + read_digits(parts.fraction, 8);
    const unsigned rest = parts.places - 8;
    if (rest > 16 || digits >= powers_of_ten[19 - rest]) return nullptr;
    // Two reads of about the same length, so that no branch depends on whether `rest` passes 8.
    const unsigned middle = (rest + 1) / 2;
    const unsigned last = rest / 2;
    const std::uint64_t tail = last == 0 ? 0 : read_digits(parts.fraction + 8 + middle, last);
    digits = digits * powers_of_ten[rest] +
             read_digits(parts.fraction + 8, middle) * powers_of_ten[last] + tail;
  } else if (parts.places != 0) {
    digits = digits * powers_of_ten[parts.places] + read_digits(parts.fraction, parts.places);
  }
  std::uint64_t bits = 0;
  const int power = parts.exponent - static_cast<int>(parts.places);
  if (!try_nearest_double(digits, power, bits)) return nullptr;
  number = std::bit_cast<double>(bits | parts.is_negative << 63);
  return end;
}

// The float that parsing a double and narrowing it gives. That needs no exact double: it is enough
// that a bound on either side of the number narrows to the same float.
[[gnu::always_inline]] inline const char* parse_short_number(const char* at, float& number) {
  using namespace decimal;
  Parts parts;  // NOLINT(*-member-init)
  const char* const end = take_apart(at, parts);
  if (end == nullptr) return nullptr;
  // What the digits after the sixteenth may add, by how many places there are.
  static constexpr std::array<double, 2> unread{0, 1e-16};
  double low =
      static_cast<std::int32_t>(parts.whole) + estimate_fraction(parts.fraction, parts.places);
  double high = low + unread[parts.places > 16 ? 1 : 0];
  if (parts.exponent != 0) [[unlikely]] {
    if (parts.exponent < min_read_power || parts.exponent > 29) return nullptr;  // so it is finite
    const auto [significand, exponent] = binary_powers[parts.exponent - min_read_power];
    const double scale = static_cast<double>(significand) *
                         std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
    low *= scale;
    high *= scale;
  }
  constexpr double margin = 0x1p-48;  // several times all the rounding errors
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(low * (1 - margin)));
  if (bits != std::bit_cast<std::uint32_t>(static_cast<float>(high * (1 + margin)))) return nullptr;
  number = std::bit_cast<float>(bits | static_cast<std::uint32_t>(parts.is_negative << 31));
  return end;
}

// It takes up to 7 digits, with no fraction or exponent.
template <std::integral T>
[[gnu::always_inline]] inline const char* parse_short_number(const char* at, T& number) {
  using namespace decimal;
  const bool is_negative = std::is_signed_v<T> && *at == '-';
  at += is_negative ? 1 : 0;
  const auto length = static_cast<unsigned>(std::countr_zero(flag_non_digits(at))) / 8;
  if (length - 1 >= 7 || at[length] == '.' || (at[length] | 0x20) == 'e') return nullptr;
  const std::uint64_t size = read_digits(at, length);
  const bool has_leading_zero = *at == '0' && length > 1;
  if (has_leading_zero || size > std::numeric_limits<T>::max()) return nullptr;
  number = static_cast<T>(is_negative ? -size : size);
  return at + length;
}

}  // namespace pyruntime
