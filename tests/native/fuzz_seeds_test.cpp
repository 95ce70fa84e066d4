// Keeps the fuzz targets true to the code between runs of `ci/fuzz`.
#include "../fuzz/target.h"
#include "codec_samples.h"

using namespace pyruntime;
using namespace pyruntime::testing;

TEST_CASE("fuzz targets take their seeds and survive damaged ones") {
  REQUIRE(!fuzz_targets().empty());
  for (const auto& [name, target] : fuzz_targets()) {
    const Strings seeds = target.seeds();
    CodecSamples samples(0);
    std::size_t taken = 0;
    for (std::size_t index = 0; index < seeds.size(); ++index) {
      INFO("(", name, ", seed ", index, ")");
      taken += target.run(seeds[index]) ? 1 : 0;
      for (const std::string& word : target.words) {
        if (samples.below(4) == 0) target.run(samples.damaged(seeds[index], word));
      }
    }
    INFO("(", name, " took ", taken, " of ", seeds.size(), ")");
    REQUIRE(taken * 8 >= seeds.size());
  }
}
