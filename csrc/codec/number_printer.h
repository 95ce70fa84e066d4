// The fast path for printing the doubles that fill most JSON tensors.
#pragma once

#include <algorithm>

#include "codec/decimal_digits.h"

namespace pyruntime {

// The space that printing a number needs, which is more than its text takes.
inline constexpr std::size_t max_printed_size = 48;

namespace decimal {

// All that fit in 128 bits, each shifted so that its top bit is set.
inline constexpr auto powers_of_five = [] {
  std::array<Wide, 56> powers{};
  Wide power = 1;
  for (Wide& shifted : powers) {
    for (shifted = power; shifted >> 127 == 0;) shifted <<= 1;
    power *= 5;
  }
  return powers;
}();

// `digits` * 10^-`places`. It has 16 or 17 digits, of which the last may be zeros, or else is zero.
struct Decimal {
  std::uint64_t digits;
  int places;
};

// The shortest decimal that reads back as the number's size, and of those the nearest. Zero for
// what is left to a full printer: all but about 1e-39 to 1e14, and what is too close to call.
//
// As in Giulietti's Schubfach, the number is scaled by a power of ten so that the interval that
// rounds to it is from 1 to 10 wide. A multiple of 10 in there is the answer, or else the nearest
// integer is.
[[gnu::always_inline]] inline Decimal shortest(double number) {
  constexpr std::uint64_t leading_one = std::uint64_t{1} << 52;
  const auto bits = std::bit_cast<std::uint64_t>(number);
  const std::uint64_t significand = bits % leading_one | leading_one;
  const int exponent = static_cast<int>(bits >> 52 & 0x7FF) - 1075;
  const int places = -(exponent * 315'653 >> 20);  // the factor is log10(2)
  if (places < 2 || places >= std::ssize(powers_of_five)) return {};
  const int shift = exponent + (places * 217'707 >> 16) + 1;  // from 1 to 4; this one is log2(10)
  const auto high = static_cast<std::uint64_t>(powers_of_five[places] >> 64);
  const auto low = static_cast<std::uint64_t>(powers_of_five[places]);
  const Wide below = Wide{significand << shift} * low;
  const Wide scaled = Wide{significand << shift} * high + (below >> 64);
  const auto whole = static_cast<std::uint64_t>(scaled >> 64);
  const auto fraction = static_cast<std::uint64_t>(scaled);

  // These have 60 bits after the point, and each is less than a unit too small.
  const std::uint64_t last_digit = whole % 10;
  const std::uint64_t past_ten = last_digit << 60 | fraction >> 4;
  const std::uint64_t reach = high >> (5 - shift);  // half of the interval
  constexpr std::uint64_t ten = std::uint64_t{10} << 60;
  if (past_ten == reach || ten - (past_ten + reach) <= 1) return {};
  // Below a power of two, the interval is only half as wide.
  if (significand == leading_one && past_ten != 0) return {};

  const std::uint64_t breaks_tie = (whole & 1) | (static_cast<std::uint64_t>(below) != 0 ? 1 : 0);
  const std::uint64_t nearest = whole + ((fraction | breaks_tie) > std::uint64_t{1} << 63 ? 1 : 0);
  // Masks, because a branch on these could not be predicted.
  const std::uint64_t up = past_ten + reach > ten ? ~std::uint64_t{0} : 0;
  const std::uint64_t is_round = up | (past_ten < reach ? ~std::uint64_t{0} : 0);
  return {(nearest & ~is_round) | ((whole - last_digit + (up & 10)) & is_round), places};
}

// A Decimal as 17 digits.
struct Digits {
  std::array<char, 16> rest;
  std::uint8_t lead;         // the first one's value, which is zero only for zero
  std::uint8_t length;       // without the zeros at the end
  std::int8_t before_point;  // negative if zeros come between the point and the first
};

[[gnu::always_inline]] inline Digits digits_of(Decimal decimal) {
  const std::uint64_t is_short = decimal.digits < powers_of_ten[16] ? 1 : 0;
  const std::uint64_t all = decimal.digits * (1 + 9 * is_short);
  const std::uint64_t first_nine = all / powers_of_ten[8];
  const std::uint32_t lead = static_cast<std::uint32_t>(first_nine) / 100'000'000;
  Digits digits;  // NOLINT(*-member-init)
  const unsigned length = print_sixteen(digits.rest.data(), first_nine - lead * powers_of_ten[8],
                                        all - first_nine * powers_of_ten[8]);
  digits.lead = static_cast<std::uint8_t>(lead);
  digits.length = static_cast<std::uint8_t>(length + 1);
  digits.before_point = static_cast<std::int8_t>(17 - static_cast<int>(is_short) - decimal.places);
  return digits;
}

// Writes a number other than zero, and returns its end.
[[gnu::always_inline]] inline char* print(char* out, const Digits& digits) {
  const int length = digits.length;
  // NOLINTNEXTLINE(bugprone-signed-char-misuse): it is a number, and may be negative
  const int before_point = digits.before_point;
  const auto put_digits = [&](char* lead, char* rest) {
    *lead = static_cast<char>('0' + digits.lead);
    std::memcpy(rest, digits.rest.data(), digits.rest.size());
  };
  if (before_point > 1) {
    put_digits(out, out + 1);
    const Wide after_point = std::bit_cast<Wide>(digits.rest) >> (8 * (before_point - 1));
    out[before_point] = '.';
    std::memcpy(out + before_point + 1, &after_point, sizeof after_point);
    return out + std::max(length, before_point + 1) + 1;
  }
  if (before_point > -6) {  // 1.5, 0.15 or 0.0015
    store_word(out, in_each_byte('0'));
    char* const rest = out + 3 - before_point;
    put_digits(rest - 1 - (before_point > 0 ? 1 : 0), rest);
    out[1] = '.';
    return out + std::max(length + 2 - before_point, 3);
  }
  put_digits(out, out + 2);
  out[1] = '.';
  out += length == 1 ? 1 : length + 1;
  const int power = 1 - before_point;
  *out++ = 'e';
  *out++ = '-';
  *out++ = static_cast<char>('0' + power / 10);
  *out++ = static_cast<char>('0' + power % 10);
  return out;
}

}  // namespace decimal
}  // namespace pyruntime
