// libFuzzer's entry points. FUZZ_TARGET names the target, and FUZZ_DIRECTORY says where to put its
// `seeds` and `words`, which libFuzzer then reads.
#define DOCTEST_CONFIG_IMPLEMENT
#include <filesystem>
#include <fstream>
#include <iomanip>

#include "target.h"

using namespace pyruntime::testing;

namespace {

const FuzzTarget* target = nullptr;

void write_words(const std::filesystem::path& path) {
  std::ofstream file(path);
  file << std::hex << std::setfill('0');
  for (const std::string& word : target->words) {
    file << '"';
    for (const unsigned char byte : word) file << "\\x" << std::setw(2) << +byte;
    file << "\"\n";
  }
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  static doctest::Context context;
  context.setAsDefaultForAssertsOutOfTestCases();  // a failed REQUIRE aborts
  const char* name = std::getenv("FUZZ_TARGET");
  target = &fuzz_targets().at(name == nullptr ? "" : name);
  if (const char* directory = std::getenv("FUZZ_DIRECTORY")) {
    const std::filesystem::path root(directory);
    write_words(root / "words");
    std::size_t count = 0;
    for (const std::string& seed : target->seeds()) {
      std::ofstream(root / "seeds" / std::to_string(count++), std::ios::binary) << seed;
    }
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* bytes, std::size_t size) {
  target->run({bytes, size});
  return 0;
}
