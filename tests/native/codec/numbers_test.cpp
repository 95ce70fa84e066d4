#include <charconv>
#include <cmath>
#include <random>

#include "codec/json_arrays.h"
#include "codec/json_data.h"
#include "codec/json_writer.h"
#include "testing.h"

namespace pyruntime::testing {
namespace {

// Most are of the kinds where a shortcut could go wrong: ties, round numbers and their neighbours.
double awkward_double(std::mt19937_64& random) {
  const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
  const double sign = below(2) == 0 ? 1 : -1;
  switch (below(8)) {
    case 0:
      return std::bit_cast<double>(random());
    case 1:
      return std::bit_cast<float>(static_cast<std::uint32_t>(random()));
    case 2:
      return sign * std::ldexp(static_cast<double>(random() >> 11), below(200) - 190);
    case 3:
      return sign * below(100'000) / std::pow(10.0, below(20));
    case 4:
      return sign * std::ldexp(below(64), below(200) - 140);
    case 5:
      return std::nextafter((1 + below(9)) * std::pow(10.0, below(64) - 42), sign * 1e99);
    case 6:
      return static_cast<double>(random() >> below(64)) / 8;
    default: {  // halfway between two floats, or just beside that
      const auto low = static_cast<float>(std::ldexp(below(1 << 24), below(60) - 50));
      const double middle = (double{low} + std::nextafter(low, INFINITY)) / 2;
      return below(2) == 0 ? middle : std::nextafter(middle, sign * 1e99);
    }
  }
}

// Reads the start of `text` with the shortcuts, and where it is too near the end for them.
template <typename T>
void check_shortcut(const std::string& text) {
  INFO(text);
  const std::string padded = text + std::string(number_lookahead, ' ');
  JsonReader fast(padded);
  JsonReader plain(text);
  T found{};
  T expected{};
  REQUIRE(fast.try_read(found) == plain.try_read(expected));
  if (plain.offset() == 0) return;
  REQUIRE(fast.offset() == plain.offset());
  REQUIRE(std::memcmp(&found, &expected, sizeof found) == 0);
}

TEST_CASE("doubles print as to_chars prints them") {
  std::mt19937_64 random(1);
  for (unsigned i = 0; i < scaled(300'000); ++i) {
    const double number = awkward_double(random);
    std::array<char, max_printed_size> found{};
    std::array<char, max_printed_size> expected{};
    REQUIRE(std::string_view(found.data(), print_json(found.data(), number)) ==
            std::string_view(expected.data(), print_any_number(expected.data(), number)));
  }
}

TEST_CASE("numbers are read as from_chars reads them") {
  std::mt19937_64 random(2);
  for (unsigned i = 0; i < scaled(100'000); ++i) {
    const double number = awkward_double(random);
    if (!std::isfinite(number)) continue;
    const auto format = i % 2 == 0 ? std::chars_format::scientific : std::chars_format::general;
    std::array<char, 2 * number_lookahead> text{};
    const char* end =
        std::to_chars(text.begin(), text.end(), number, format, static_cast<int>(random() % 26))
            .ptr;
    double expected = 0;
    std::from_chars(text.data(), end, expected);
    INFO(text.data());
    if (double found = 0; const char* stop = parse_short_number(text.data(), found)) {
      REQUIRE(stop == end);
      REQUIRE(std::bit_cast<std::uint64_t>(found) == std::bit_cast<std::uint64_t>(expected));
    }
    if (float found = 0; const char* stop = parse_short_number(text.data(), found)) {
      REQUIRE(stop == end);
      REQUIRE(std::bit_cast<std::uint32_t>(found) ==
              std::bit_cast<std::uint32_t>(static_cast<float>(expected)));
    }
  }
}

TEST_CASE("shortcuts take and refuse the same texts as the full parsers") {
  std::mt19937_64 random(3);
  constexpr std::string_view symbols = "000112345678999..--+eE,]/:\xB0";
  for (unsigned i = 0; i < scaled(50'000); ++i) {
    std::string text(1 + random() % 12, ' ');
    for (char& symbol : text) symbol = symbols[random() % symbols.size()];
    check_shortcut<double>(text);
    check_shortcut<float>(text);
    check_shortcut<std::int8_t>(text);
    check_shortcut<std::uint16_t>(text);
    check_shortcut<std::int64_t>(text);
  }
}

constexpr std::int64_t long_count = 70'000;

TEST_CASE("long arrays are printed in order and read back") {
  std::mt19937_64 random(4);
  std::vector<double> numbers(long_count);
  std::string expected;
  for (double& number : numbers) {
    do {
      number = awkward_double(random);
    } while (std::isnan(number));
    put_json(expected, number);
    expected += ',';
  }
  expected.pop_back();
  const std::string_view bytes(reinterpret_cast<char*>(numbers.data()), 8 * numbers.size());
  std::string printed = "[";
  put_json_numbers(printed, DataType::fp64, bytes);
  REQUIRE(printed.substr(1) == expected);

  printed += R"( ] , "shape": [1,2]})";
  JsonReader reader(printed);
  std::vector<double> found(long_count);
  REQUIRE(try_read_long_array(reader, DataType::fp64, std::as_writable_bytes(std::span(found))));
  CHECK(found == numbers);
  CHECK(reader.unread() == R"(, "shape": [1,2]})");
}

TEST_CASE("a long array is read in pieces only if reading it whole gives the same") {
  std::string rows = "[";
  for (int i = 0; i < long_count; ++i) {
    rows += text(i % 7 == 0 ? "[" : "", i, i % 7 == 6 ? "]" : "", i + 1 < long_count ? ", " : "]");
  }
  std::mt19937_64 random(5);
  for (unsigned i = 0; i <= scaled(40); ++i) {
    std::string damaged = rows + R"(,"more":[1,2]})";
    // Near the start, the end, and where the first piece ends.
    const std::array<std::size_t, 3> places{0, rows.size() - 8, (64 << 10) - 4};
    constexpr std::array<std::string_view, 7> marks{"[", "]", ",", " ", "", "],[", "[],"};
    if (i != 0) damaged.replace(places[i % 3] + random() % 12, random() % 2, marks[random() % 7]);
    std::vector<std::int32_t> found(long_count);
    JsonReader reader(damaged);
    if (!try_read_long_array(reader, DataType::int32, std::as_writable_bytes(std::span(found)))) {
      REQUIRE(i != 0);
      REQUIRE(reader.offset() == 0);
      continue;
    }
    std::vector<std::int32_t> expected;
    JsonReader whole(damaged);
    whole.read_flattened("an array", [&] { REQUIRE(whole.try_read(expected.emplace_back())); });
    whole.peek();
    REQUIRE(found == expected);
    REQUIRE(reader.offset() == whole.offset());
  }
}

}  // namespace
}  // namespace pyruntime::testing
