// Converts to and from FP16 and BF16, for which C++ has no type. The codecs and traces use it.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace pyruntime {

// A float of 16 bits, laid out as IEEE 754's wider ones are.
template <int fraction_bits>
struct Half {
  static constexpr int bias = (1 << (14 - fraction_bits)) - 1;  // and the largest exponent
  static constexpr std::uint16_t sign_bit = 0x8000;
  static constexpr std::uint16_t infinity = 0x7FFF >> fraction_bits << fraction_bits;

  std::uint16_t bits;

  // Rounds once, with ties to even. What is too large becomes infinite.
  static Half nearest(double number) {
    const int sign = std::signbit(number) ? sign_bit : 0;
    const auto with_sign = [&](int size) { return Half{static_cast<std::uint16_t>(sign | size)}; };
    if (std::isnan(number)) return with_sign(infinity | 1 << (fraction_bits - 1));
    const int exponent = std::max(std::ilogb(number), 1 - bias);
    if (exponent > bias) return with_sign(infinity);
    // The leading 1 is among the steps, and carries into the exponent, as does rounding up.
    const double steps = std::rint(std::ldexp(std::abs(number), fraction_bits - exponent));
    return with_sign(((exponent + bias - 1) << fraction_bits) + static_cast<int>(steps));
  }

  // The conversion is exact.
  float widened() const {
    constexpr auto bias_difference = std::bit_cast<float>(std::uint32_t{254 - bias} << 23U);
    const std::uint32_t sign = (bits & std::uint32_t{sign_bit}) << 16U;
    const std::uint32_t rest = (bits & 0x7FFFU) << (23U - fraction_bits);
    if ((bits & infinity) == infinity) return std::bit_cast<float>(sign | 0x7F800000U | rest);
    return std::bit_cast<float>(sign | rest) * bias_difference;
  }
};

using Fp16 = Half<10>;
using Bf16 = Half<7>;

// An element as a number that C++ can work with.
template <typename T>
T widened(T element) {
  return element;
}
template <int fraction_bits>
float widened(Half<fraction_bits> element) {
  return element.widened();
}

}  // namespace pyruntime
