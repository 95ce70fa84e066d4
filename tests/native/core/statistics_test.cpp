// Latency quantiles, and the queue of finished traces.
#include <algorithm>
#include <cmath>

#include "core/latency_distribution.h"
#include "testing.h"
#include "trace/export_queue.h"

using namespace pyruntime;
using namespace std::chrono_literals;

TEST_CASE("a quantile is within a percent at every scale") {
  const Instant now(1h);
  for (Duration unit = 1ns; unit < 1h; unit = (unit * 3) / 2 + 1ns) {
    QuantileWindow window;
    for (int i = 1; i <= 100; ++i) window.add(unit * i, now);
    for (const int rank : {1, 25, 50, 75, 100}) {
      const Duration found = window.quantile(rank / 100.0, now).value_or(0ns);
      REQUIRE(std::chrono::abs(found - (unit * rank)) * 100 <= unit * rank);
    }
  }
}

TEST_CASE("a window forgets what is a minute old") {
  const Instant start(1h);
  QuantileWindow window;
  window.add(100ns, start);
  window.add(7ns, start + 30s);
  REQUIRE(window.quantile(1, start + 59s) == 100ns);
  REQUIRE(window.quantile(1, start + 60s) == 7ns);
  window.add(9ns, start + 60s);
  REQUIRE(window.quantile(1, start + 60s) == 9ns);
  REQUIRE(!window.quantile(1, start + 120s));
}

TEST_CASE("a full export queue drops traces but not the end of a series") {
  TraceExportQueue export_queue;
  for (int i = 0; i < 3; ++i)
    export_queue.post({{}, TraceRecord{.bytes = TraceExportQueue::max_bytes / 2}});
  export_queue.post({});
  export_queue.close();
  REQUIRE(export_queue.dropped() == 1);
  const std::vector<ExportItem> items = export_queue.take();
  REQUIRE(items.size() == 3);
  REQUIRE(!items.back().record);
  REQUIRE(export_queue.take().empty());
}
