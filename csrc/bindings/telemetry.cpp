// Binds the models' statistics and the tracer, for pyruntime/telemetry.

#include "bindings/bindings.h"
#include "core/statistics.h"
#include "trace/export_queue.h"
#include "trace/slow_requests.h"
#include "trace/tracer.h"

namespace pyruntime {
namespace {

void bind_counters(py::module_& module) {
  py::class_<DurationCounter>(module, "DurationCounter")
      .def_readonly("count", &DurationCounter::count)
      .def_readonly("ns", &DurationCounter::ns);
  py::class_<Latency, DurationCounter>(module, "Latency")
      .def("keep_quantiles",
           [](Latency& self, bool keeps) {
             if (keeps != (self.recent != nullptr)) {
               self.recent = keeps ? std::make_unique<QuantileWindow>() : nullptr;
             }
           })
      .def("quantile_ns", [](const Latency& self, double fraction) -> std::optional<std::int64_t> {
        const auto time =
            self.recent ? self.recent->quantile(fraction, Instant::clock::now()) : std::nullopt;
        return time ? std::optional(time->count()) : std::nullopt;
      });
  py::class_<Histogram>(module, "Histogram")
      .def_readonly("bounds", &Histogram::bounds)
      .def_readonly("counts", &Histogram::counts)
      .def_readonly("sum", &Histogram::sum);
  py::class_<BatchStatistics>(module, "BatchStatistics")
      .def_readonly("compute_input", &BatchStatistics::compute_input)
      .def_readonly("compute_infer", &BatchStatistics::compute_infer)
      .def_readonly("compute_output", &BatchStatistics::compute_output);
  py::class_<ResponseStatistics>(module, "ResponseStatistics")
      .def_readonly("success", &ResponseStatistics::success)
      .def_readonly("fail", &ResponseStatistics::fail)
      .def_readonly("empty_response", &ResponseStatistics::empty)
      .def_readonly("cancel", &ResponseStatistics::cancel);
}

void bind_statistics(py::module_& module) {
  py::class_<Statistics>(module, "Statistics")
      .def_readonly("success", &Statistics::success)
      .def_readonly("fail", &Statistics::fail)
      .def_readonly("queue", &Statistics::queue)
      .def_readonly("compute_input", &Statistics::compute_input)
      .def_readonly("compute_infer", &Statistics::compute_infer)
      .def_readonly("compute_output", &Statistics::compute_output)
      .def_readonly("cache_hit", &Statistics::cache_hit)
      .def_readonly("cache_miss", &Statistics::cache_miss)
      .def_readonly("inference_count", &Statistics::inference_count)
      .def_readonly("execution_count", &Statistics::execution_count)
      .def_property_readonly("last_inference_ns",
                             [](const Statistics& self) {
                               return Duration(self.last_inference.time_since_epoch()).count();
                             })
      .def_readonly("failures", &Statistics::failures)
      .def_property_readonly("last_error",
                             [](const Statistics& self) { return lossy_str(self.last_error.text); })
      .def_readonly("batches", &Statistics::batches)
      .def_property_readonly("responses", [](const Statistics& self) { return self.responses; })
      .def_readonly("first_response_ms", &Statistics::first_response_ms)
      .def_readonly("copied_bytes", &Statistics::copied_bytes)
      .def("keep_quantiles", &Statistics::keep_quantiles)
      .def("keep_histogram", [](Statistics& self, std::vector<double> bounds) {
        if (self.first_response_ms && self.first_response_ms->bounds == bounds) return;
        self.first_response_ms.emplace(std::move(bounds));
      });
}

// Waits for finished traces, and prints them, without the GIL.
py::list take_traces(Tracer& tracer, bool as_spans) {
  std::vector<std::pair<TraceSeries, std::string>> printed;
  {
    const py::gil_scoped_release unlocked;
    const auto print = as_spans ? spans_text : triton_text;
    for (const auto& [series, record] : tracer.export_queue().take()) {
      printed.emplace_back(series, record ? print(*record) : "");
    }
  }
  py::list rows;
  for (const auto& [series, text] : printed) {
    rows.append(py::make_tuple(py::bytes(text), series.id, series.log_frequency, series.is_counted,
                               series.is_complete));
  }
  return rows;
}

void bind_tracer(py::module_& module) {
  py::class_<Tracer>(module, "Tracer")
      .def(
          "configure",
          [](Tracer& self, const std::string& model, bool timestamps, bool tensors, bool spans,
             std::uint32_t rate, std::int64_t count, std::uint32_t log_frequency) {
            self.configure(model, {timestamps, tensors, spans, rate, count, log_frequency});
          },
          "model"_a, "timestamps"_a, "tensors"_a, "spans"_a, "rate"_a, "count"_a, "log_frequency"_a)
      .def("set_watched", &Tracer::set_watched)
      .def("slow_request",
           [](const Tracer& self, const std::string& model,
              std::int64_t version) -> std::optional<py::bytes> {
             const SlowRequests* slow = self.slow_requests();
             const auto record = slow == nullptr ? std::nullopt : slow->of(model, version);
             return record ? std::optional<py::bytes>(spans_text(*record)) : std::nullopt;
           })
      .def("forget", &Tracer::forget)
      .def("remaining", &Tracer::remaining)
      .def_property_readonly("dropped", [](Tracer& self) { return self.export_queue().dropped(); })
      .def("take", &take_traces)
      .def("close", &Tracer::close);
}

}  // namespace

void bind_telemetry(py::module_& module) {
  bind_counters(module);
  bind_statistics(module);
  bind_tracer(module);
}

}  // namespace pyruntime
