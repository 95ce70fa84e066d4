// doctest, and two helpers that most of the native tests use.
#pragma once

#include <doctest/doctest.h>

#include <cstdlib>
#include <string>

#include "base/status.h"

namespace pyruntime::testing {

// How many seeds to try: NATIVE_TEST_PERCENT of the usual number, if that is set.
inline unsigned scaled(unsigned usual) {
  const char* percent = std::getenv("NATIVE_TEST_PERCENT");
  return percent == nullptr ? usual : static_cast<unsigned>(usual * std::stoul(percent) / 100);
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
