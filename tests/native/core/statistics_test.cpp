// Latency quantiles, and the queue of finished traces.
#include <algorithm>
#include <cmath>

#include "check.h"
#include "core/latency_distribution.h"
#include "trace/export_queue.h"

using namespace pyruntime;
using namespace std::chrono_literals;

TEST(a_quantile_is_within_a_percent_at_every_scale) {
  const Instant now(1h);
  for (Duration unit = 1ns; unit < 1h; unit = (unit * 3) / 2 + 1ns) {
    QuantileWindow window;
    for (int i = 1; i <= 100; ++i) window.add(unit * i, now);
    for (const int rank : {1, 25, 50, 75, 100}) {
      const Duration found = window.quantile(rank / 100.0, now).value_or(0ns);
      CHECK(std::chrono::abs(found - (unit * rank)) * 100 <= unit * rank);
    }
  }
}

TEST(a_window_forgets_what_is_a_minute_old) {
  const Instant start(1h);
  QuantileWindow window;
  window.add(100ns, start);
  window.add(7ns, start + 30s);
  CHECK(window.quantile(1, start + 59s) == 100ns);
  CHECK(window.quantile(1, start + 60s) == 7ns);
  window.add(9ns, start + 60s);
  CHECK(window.quantile(1, start + 60s) == 9ns);
  CHECK(!window.quantile(1, start + 120s));
}

TEST(a_full_export_queue_drops_traces_but_not_the_end_of_a_series) {
  TraceExportQueue export_queue;
  for (int i = 0; i < 3; ++i)
    export_queue.post({{}, TraceRecord{.bytes = TraceExportQueue::max_bytes / 2}});
  export_queue.post({});
  export_queue.close();
  CHECK(export_queue.dropped() == 1);
  const std::vector<ExportItem> items = export_queue.take();
  CHECK(items.size() == 3 && !items.back().record);
  CHECK(export_queue.take().empty());
}
