#include "codec/decimal.h"

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace pyruntime {
namespace {

// Those that a double holds exactly.
constexpr std::array<double, 23> powers_of_ten{1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,
                                               1e8,  1e9,  1e10, 1e11, 1e12, 1e13, 1e14, 1e15,
                                               1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};

constexpr std::uint64_t in_each_byte(std::uint8_t byte) { return 0x0101010101010101U * byte; }

bool is_digit(char symbol) { return symbol >= '0' && symbol <= '9'; }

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
