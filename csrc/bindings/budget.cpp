// The bound on waiting bytes, for the frontends that are written in Python.
#include <malloc.h>

#include "bindings/bindings.h"
#include "core/connection_quota.h"
#include "engine/engine.h"
#include "wire/admission.h"

namespace py = pybind11;

namespace pyruntime {

void bind_budget(py::module_& module) {
  py::class_<Allowance, std::shared_ptr<Allowance>>(module, "Allowance")
      .def_property_readonly("bytes", &Allowance::bytes)
      .def_property_readonly("refusals", &Allowance::refusals);

  py::class_<Charge>(module, "Charge")
      .def_static("for_request", &reserve)
      .def("grow", [](Charge& self, std::size_t more) { self.admit(self.bytes() + more, ""); })
      .def("arrive", [](Charge& self) { self.become(Charge::Kind::work); })
      .def("release", [](Charge& self) { self.resize(0); })
      .def("is_in_the_way", [](Charge& self) { return self.is_in_the_way(); });

  py::class_<ConnectionQuota, std::shared_ptr<ConnectionQuota>>(module, "ConnectionQuota")
      .def(py::init([](Engine& engine) { return ConnectionQuota(engine.core().budget()); }));

  py::class_<UnreadAnswer>(module, "UnreadAnswer")
      .def(py::init(
          [](Engine& engine, std::string_view model, std::string_view version, std::size_t bytes) {
            return UnreadAnswer(allowance_of(engine, model, version),
                                std::make_shared<ConnectionQuota>(engine.core().budget()), bytes);
          }))
      .def("release", [](UnreadAnswer& self) { self.resize(0); })
      .def("is_in_the_way", &UnreadAnswer::is_in_the_way);

  module.attr("LEAST_PROGRESS_BYTES") = least_progress_bytes;
  module.attr("SENDER_STALL_SECONDS") = sender_stall_seconds;
  // glibc keeps up to 64 MiB at the top of each further thread's heap, and never trims that.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it is called before any thread starts
  module.def("keep_one_heap", [] { mallopt(M_ARENA_MAX, 1); });
}

}  // namespace pyruntime
