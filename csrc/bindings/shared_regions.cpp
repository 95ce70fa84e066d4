// Registering clients' shared memory.
#include "frontend/shared_regions.h"

#include "bindings/bindings.h"

namespace py = pybind11;

namespace pyruntime {

void bind_shared_regions(py::module_& module) {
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
