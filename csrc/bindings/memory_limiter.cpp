// The bound on waiting bytes, for the frontends that are written in Python.
#include <malloc.h>

#include "bindings/bindings.h"
#include "core/connection_quota.h"
#include "engine/engine.h"
#include "frontend/admission.h"

namespace py = pybind11;

namespace pyruntime {

void bind_memory_limiter(py::module_& module) {
  py::class_<ModelQuota, std::shared_ptr<ModelQuota>>(module, "ModelQuota")
      .def_property_readonly("bytes", &ModelQuota::bytes)
      .def_property_readonly("refusals", &ModelQuota::refusals);

  py::class_<Reservation>(module, "Reservation")
      .def_static("for_request", &reserve)
      .def("grow", [](Reservation& self, std::size_t more) { self.admit(self.bytes() + more, ""); })
      .def("arrive", [](Reservation& self) { self.become(Reservation::Kind::work); })
      .def("release", [](Reservation& self) { self.resize(0); })
      .def("is_in_the_way", [](Reservation& self) { return self.is_in_the_way(); });

  py::class_<ConnectionQuota, std::shared_ptr<ConnectionQuota>>(module, "ConnectionQuota")
      .def(
          py::init([](Engine& engine) { return ConnectionQuota(engine.core().memory_limiter()); }));

  py::class_<UnreadAnswer>(module, "UnreadAnswer")
      .def(py::init(
          [](Engine& engine, std::string_view model, std::string_view version, std::size_t bytes) {
            return UnreadAnswer(quota_of(engine, model, version),
                                std::make_shared<ConnectionQuota>(engine.core().memory_limiter()),
                                bytes);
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
