// A fuzz target. `ci/fuzz` runs one under libFuzzer, and the native tests replay each one's seeds.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "../native/testing.h"
#include "base/status.h"

namespace pyruntime::testing {

using Strings = std::vector<std::string>;

struct FuzzTarget {
  // Throws, or crashes, only for a fault of ours. Returns whether a parser took the input.
  bool (*run)(std::string_view input);
  Strings (*seeds)();
  Strings words;  // the fuzzer's dictionary
};

inline std::map<std::string, FuzzTarget>& fuzz_targets() {
  static std::map<std::string, FuzzTarget> all;
  return all;
}

inline bool add_fuzz_target(const char* name, FuzzTarget target) {
  return fuzz_targets().emplace(name, std::move(target)).second;
}

// The choices that a target takes from the front of its input. Past the end, each is zero.
class Choices {
 public:
  explicit Choices(std::string_view input) : rest_(input) {}

  std::uint8_t byte() {
    const std::string_view taken = bytes(1);
    return taken.empty() ? 0 : static_cast<std::uint8_t>(taken.front());
  }
  std::size_t two_bytes() {
    const std::size_t low = byte();
    return low | std::size_t{byte()} << 8;
  }
  std::string_view bytes(std::size_t most) {
    const std::string_view taken = rest_.substr(0, most);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  std::string_view rest() const { return rest_; }

 private:
  std::string_view rest_;
};

// As `Choices::two_bytes` reads it.
inline std::string two_bytes(std::size_t number) {
  return {static_cast<char>(number), static_cast<char>(number >> 8)};
}

// What `parse` returns, or nothing if it refuses. A refusal must blame the sender, and say why.
template <typename Parse>
auto unless_refused(Parse parse) -> std::optional<decltype(parse())> {
  try {
    return parse();
  } catch (const Error& error) {
    REQUIRE(error.status().code == Code::invalid_argument);
    REQUIRE(!error.status().message.empty());
    return std::nullopt;
  }
}

}  // namespace pyruntime::testing
