// Python's access to admission, read fairness and clients' shared memory.
#include <malloc.h>

#include "bindings/bindings.h"
#include "core/connection_quota.h"
#include "engine/engine.h"
#include "frontend/admission.h"
#include "frontend/read_fairness.h"
#include "frontend/shared_regions.h"

namespace pyruntime {

void bind_frontend(py::module_& module) {
  py::class_<ModelQuota, std::shared_ptr<ModelQuota>>(module, "ModelQuota")
      .def_property_readonly("bytes", &ModelQuota::bytes)
      .def_property_readonly("refusals", &ModelQuota::refusals);

  py::class_<Reservation>(module, "Reservation")
      .def(py::init())
      .def("release", [](Reservation& self) { self.resize(0); });

  py::class_<ConnectionQuota, std::shared_ptr<ConnectionQuota>>(module, "ConnectionQuota")
      .def(
          py::init([](Engine& engine) { return ConnectionQuota(engine.core().memory_limiter()); }));

  py::class_<UnreadResponse>(module, "UnreadResponse")
      .def(py::init(
          [](Engine& engine, std::string_view model, std::string_view version, std::size_t bytes) {
            return UnreadResponse(quota_of(engine, model, version),
                                  std::make_shared<ConnectionQuota>(engine.core().memory_limiter()),
                                  bytes);
          }))
      .def("release", [](UnreadResponse& self) { self.resize(0); });

  using Fairness = ReadFairness<py::object>;
  module.attr("BULK_READ_BYTES") = bulk_read_bytes;
  py::class_<Fairness>(module, "ReadFairness")
      .def(py::init<bool>())
      .def_property_readonly("is_in_round", &Fairness::is_in_round)
      .def("on_accept", &Fairness::on_accept)
      .def("may_go_on",
           [](Fairness& self, py::object connection, std::size_t bytes) {
             return self.may_go_on(std::move(connection), bytes, Engine::now());
           })
      .def("end_round", [](Fairness& self) { return self.end_round(Engine::now()); });

  // glibc keeps up to 64 MiB at the top of each further thread's heap, and never trims that.
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it is called before any thread starts
  module.def("keep_one_heap", [] { mallopt(M_ARENA_MAX, 1); });

  using HostAndPort = std::pair<std::string, std::uint16_t>;
  py::class_<SharedRegions>(module, "SharedRegions")
      .def(py::init())
      .def("for_client",
           [](const SharedRegions& self, HostAndPort client, HostAndPort server,
              bool trusts_unknown) {
             return self.for_client({std::move(client.first), client.second},
                                    {std::move(server.first), server.second}, trusts_unknown);
           })
      .def("add", &SharedRegions::add)
      .def("remove", &SharedRegions::remove)
      .def("check_name", &SharedRegions::check_name)
      .def("add_cuda",
           [](SharedRegions& self, const std::string& name, std::string handle, std::int64_t device,
              std::uint64_t size) { self.add_cuda(name, {std::move(handle), device}, size); })
      .def("describe_cuda",
           [](const SharedRegions& self) {
             py::list rows;
             for (const auto& [name, region] : self.by_name()) {
               if (const auto& cuda = region->cuda()) {
                 rows.append(py::make_tuple(name, cuda->device, region->size(), cuda->handle));
               }
             }
             return rows;
           })
      .def("describe", [](const SharedRegions& self) {
        py::list rows;
        for (const auto& [name, region] : self.by_name()) {
          if (region->cuda()) continue;
          rows.append(py::make_tuple(name, region->key(), region->offset(), region->size()));
        }
        return rows;
      });
  module.attr("SHARED_MEMORY_IS_OFF") = shared_memory_is_off;
}

}  // namespace pyruntime
