// Registering clients' shared memory.
#include "wire/shared_regions.h"

#include "bindings/bindings.h"

namespace py = pybind11;

namespace pyruntime {

void bind_shared_regions(py::module_& module) {
  py::class_<SharedRegions>(module, "SharedRegions")
      .def(py::init())
      .def("add", &SharedRegions::add)
      .def("remove", &SharedRegions::remove)
      .def("clear", &SharedRegions::clear)
      .def("describe", [](const SharedRegions& self) {
        py::list rows;
        for (const auto& [name, region] : self.by_name()) {
          rows.append(py::make_tuple(name, region->key(), region->offset(), region->size()));
        }
        return rows;
      });
  module.attr("SHARED_MEMORY_IS_OFF") = shared_memory_is_off;
}

}  // namespace pyruntime
