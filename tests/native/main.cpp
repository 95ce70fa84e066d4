#include <iostream>
#include <string_view>

#include "check.h"

int main(int argc, char** argv) {
  const std::string_view wanted = argc > 1 ? argv[1] : "";
  int passed = 0;
  int failed = 0;
  for (const auto& [name, run] : pyruntime::testing::tests()) {
    if (wanted == "--list") {
      std::cout << name << '\n';
    } else if (wanted.empty() || wanted == name) {
      try {
        pyruntime::testing::note().clear();
        run();
        ++passed;
      } catch (const std::exception& failure) {
        std::cout << name << ": " << failure.what() << ' ' << pyruntime::testing::note() << '\n';
        ++failed;
      }
    }
  }
  if (wanted == "--list") return 0;
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed == 0 && passed > 0 ? 0 : 1;
}
