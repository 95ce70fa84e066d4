// A minimal test harness. `native_tests --list` names the tests, and `native_tests NAME` runs one.
#pragma once

#include <cstdlib>
#include <map>
#include <source_location>
#include <stdexcept>
#include <string>

#include "base/status.h"

namespace pyruntime::testing {

inline std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

// Printed with a failure: the seed that replays it, say.
inline std::string& note() {
  static std::string current;
  return current;
}

// How many seeds to try: NATIVE_TEST_PERCENT of the usual number, if that is set.
inline unsigned scaled(unsigned usual) {
  const char* percent = std::getenv("NATIVE_TEST_PERCENT");
  return percent == nullptr ? usual : static_cast<unsigned>(usual * std::stoul(percent) / 100);
}

inline void check(bool holds, const char* condition,
                  std::source_location where = std::source_location::current()) {
  if (holds) return;
  throw std::logic_error(std::string(where.file_name()) + ":" + std::to_string(where.line()) +
                         ": " + condition);
}

bool is_refused(auto action) {
  try {
    action();
  } catch (const Error&) {
    return true;
  }
  return false;
}

}  // namespace pyruntime::testing

#define CHECK(...) ::pyruntime::testing::check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__)

#define TEST(name)                                                                                \
  static void name();                                                                             \
  static const bool name##_is_listed = ::pyruntime::testing::tests().emplace(#name, name).second; \
  static void name()
