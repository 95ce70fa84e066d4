// Converts between integers and decimal digits, eight at a time in one 64-bit word. The first digit
// is in the word's low byte, as it is when text is loaded on a little-endian machine.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

// NOLINTBEGIN(portability-simd-intrinsics): each use has a portable twin
namespace pyruntime::decimal {

static_assert(std::endian::native == std::endian::little);

__extension__ using Wide = unsigned __int128;

inline constexpr auto powers_of_ten = [] {
  std::array<std::uint64_t, 20> powers{1};
  for (std::size_t i = 1; i < powers.size(); ++i) powers[i] = powers[i - 1] * 10;
  return powers;
}();

constexpr std::uint64_t in_each_byte(std::uint8_t byte) { return 0x0101010101010101U * byte; }

inline std::uint64_t load_word(const char* at) {
  std::uint64_t word = 0;
  std::memcpy(&word, at, sizeof word);
  return word;
}

inline void store_word(char* at, std::uint64_t word) { std::memcpy(at, &word, sizeof word); }

// The top bit of each of the eight bytes at `at` that is not a digit.
inline std::uint64_t flag_non_digits(const char* at) {
  const std::uint64_t word = load_word(at) ^ in_each_byte('0');
  return (((word & in_each_byte(0x7F)) + in_each_byte(0x76)) | word) & in_each_byte(0x80);
}

// A bit for each of the 32 bytes at `at`, which is set unless the byte is a digit.
inline std::uint32_t find_non_digits(const char* at) {
  std::uint32_t found = 0;
#ifdef __SSE2__
  const auto in_half = [](const char* half) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(half));
    const __m128i lowered = _mm_add_epi8(bytes, _mm_set1_epi8(0x80 - '0'));  // '0' becomes -128
    return static_cast<std::uint32_t>(
        _mm_movemask_epi8(_mm_cmpgt_epi8(lowered, _mm_set1_epi8(-128 + 9))));
  };
  found = in_half(at) | in_half(at + 16) << 16;
#else
  for (int i = 0; i < 32; i += 8) {  // the product gathers the flags in its top byte
    found |= static_cast<std::uint32_t>(flag_non_digits(at + i) * 0x0002040810204081U >> 56) << i;
  }
#endif
  return found;
}

// The number whose eight digits are the bytes of `word`, as values from 0 to 9.
inline std::uint64_t join_digits(std::uint64_t word) {
  // Join neighbours into numbers of two, four and eight digits.
  word = (word * (1 + (10 << 8)) >> 8) & 0x00FF00FF00FF00FF;
  word = (word * (1 + (100 << 16)) >> 16) & 0x0000FFFF0000FFFF;
  return word * (1 + (std::uint64_t{10'000} << 32)) >> 32;
}

// The value of the first `count` bytes at `at`, which are 1 to 8 digits. It reads eight bytes.
inline std::uint64_t read_digits(const char* at, unsigned count) {
  return join_digits((load_word(at) & in_each_byte(0x0F)) << (64 - 8 * count));
}

// The eight digits of a number below 100,000,000, as values from 0 to 9.
inline std::uint64_t split_digits(std::uint64_t number) {
  // Halve into lanes of four, two and one digits. The multiplications stand for divisions.
  const std::uint64_t high = number * 109'951'163 >> 40;
  const std::uint64_t fours = high | (number - high * 10'000) << 32;
  const std::uint64_t hundreds = (fours * 5243 >> 19) & 0x0000007F0000007F;
  const std::uint64_t twos = hundreds | (fours - hundreds * 100) << 16;
  const std::uint64_t tens = (twos * 103 >> 10) & 0x000F000F000F000F;
  return tens | (twos - tens * 10) << 8;
}

// Writes two numbers below 100,000,000 as eight digits each. Returns how many of the sixteen come
// before the zeros at the end.
inline unsigned print_sixteen(char* out, std::uint64_t first, std::uint64_t second) {
#ifdef __SSE2__  // as `split_digits`, for both at once
  const __m128i eights =
      _mm_set_epi64x(static_cast<std::int64_t>(second), static_cast<std::int64_t>(first));
  const __m128i high = _mm_srli_epi64(_mm_mul_epu32(eights, _mm_set1_epi64x(109'951'163)), 40);
  const __m128i low = _mm_sub_epi32(eights, _mm_mul_epu32(high, _mm_set1_epi64x(10'000)));
  const __m128i fours = _mm_or_si128(high, _mm_slli_epi64(low, 32));
  const __m128i hundreds = _mm_srli_epi16(_mm_mulhi_epu16(fours, _mm_set1_epi32(5243)), 3);
  const __m128i rest = _mm_sub_epi16(fours, _mm_madd_epi16(hundreds, _mm_set1_epi32(100)));
  const __m128i twos = _mm_or_si128(hundreds, _mm_slli_epi32(rest, 16));
  const __m128i tens = _mm_mulhi_epu16(twos, _mm_set1_epi16(6554));
  const __m128i ones = _mm_sub_epi16(twos, _mm_mullo_epi16(tens, _mm_set1_epi16(10)));
  const __m128i digits = _mm_or_si128(tens, _mm_slli_epi16(ones, 8));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(out), _mm_or_si128(digits, _mm_set1_epi8('0')));
  const int nonzero = _mm_movemask_epi8(_mm_cmpgt_epi8(digits, _mm_setzero_si128()));
  return std::bit_width(static_cast<unsigned>(2 * nonzero + 1)) - 1;
#else
  const std::uint64_t high = split_digits(first);
  const std::uint64_t low = split_digits(second);
  store_word(out, high | in_each_byte('0'));
  store_word(out + 8, low | in_each_byte('0'));
  return low != 0 ? 16 - std::countl_zero(low) / 8 : 8 - std::countl_zero(high) / 8;
#endif
}

// The first 16 of the `count` digits at `at`, as a fraction. It reads 16 bytes, and its relative
// error is below 2^-51.
inline double estimate_fraction(const char* at, unsigned count) {
  static constexpr auto masks = [] {
    std::array<char, 48> bytes{};
    std::fill_n(bytes.begin(), 32, 0x0F);
    return bytes;
  }();
  const char* const mask = masks.data() + 32 - count;
#ifdef __SSE2__  // as `join_digits`, for two words at once
  const __m128i digits = _mm_and_si128(_mm_loadu_si128(reinterpret_cast<const __m128i*>(at)),
                                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(mask)));
  const __m128i twos = _mm_srli_epi16(_mm_mullo_epi16(digits, _mm_set1_epi16(1 + (10 << 8))), 8);
  const __m128i fours = _mm_madd_epi16(twos, _mm_set1_epi32(100 + (1 << 16)));
  const __m128i eights =
      _mm_madd_epi16(_mm_packs_epi32(fours, fours), _mm_set1_epi32(10'000 + (1 << 16)));
  const __m128d parts = _mm_mul_pd(_mm_cvtepi32_pd(eights), _mm_set_pd(1e-16, 1e-8));
  return parts[0] + parts[1];
#else
  return static_cast<double>(join_digits(load_word(at) & load_word(mask))) * 1e-8 +
         static_cast<double>(join_digits(load_word(at + 8) & load_word(mask + 8))) * 1e-16;
#endif
}

}  // namespace pyruntime::decimal
// NOLINTEND(portability-simd-intrinsics)
