// Describing models to the core.
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "engine/engine.h"
#include "scheduler/queue_scheduler.h"

namespace py = pybind11;
using namespace py::literals;

namespace pyruntime {
namespace {

void bind_signature(py::module_& module) {
  py::class_<TensorSpec>(module, "TensorSpec")
      .def(py::init([](std::string name, std::size_t datatype, Shape dims,
                       std::optional<Shape> reshape, bool optional, bool ragged) {
             const auto type = datatype_numbered(datatype);
             if (!type) throw py::value_error("unknown datatype");
             return TensorSpec{std::move(name),    *type,    std::move(dims),
                               std::move(reshape), optional, ragged};
           }),
           "name"_a, "datatype"_a, "dims"_a, "reshape"_a, "optional"_a = false, "ragged"_a = false);
  py::class_<Signature>(module, "Signature")
      .def(py::init<std::uint32_t, std::vector<TensorSpec>, std::vector<TensorSpec>, bool, bool>(),
           "max_batch_size"_a, "inputs"_a, "outputs"_a, "is_decoupled"_a, "is_schemaless"_a = false)
      .def_readwrite("takes_loose_elements", &Signature::takes_loose_elements);
}

void bind_scheduler(py::module_& module) {
  py::class_<QueuePolicy>(module, "QueuePolicy")
      .def(py::init<bool, std::uint64_t, bool, std::uint32_t>(), "delays"_a, "timeout_us"_a,
           "allows_override"_a, "max_size"_a);
  py::class_<SchedulerOptions>(module, "SchedulerOptions")
      .def(py::init())
      .def_readwrite("batches", &SchedulerOptions::batches)
      .def_readwrite("preferred_sizes", &SchedulerOptions::preferred_sizes)
      .def_readwrite("max_delay_us", &SchedulerOptions::max_delay_us)
      .def_readwrite("preserves_order", &SchedulerOptions::preserves_order)
      .def_readwrite("priority_levels", &SchedulerOptions::priority_levels)
      .def_readwrite("default_priority", &SchedulerOptions::default_priority)
      .def_readwrite("default_policy", &SchedulerOptions::default_policy)
      .def_readwrite("policies", &SchedulerOptions::policies);
  py::class_<Scheduler, Model, std::shared_ptr<Scheduler>>(module, "Scheduler")
      .def(py::init([](Engine& engine, std::string name, std::int64_t version, Signature signature,
                       SchedulerOptions options) -> std::shared_ptr<Scheduler> {
             return std::make_shared<QueueScheduler>(engine.core(), std::move(name), version,
                                                     std::move(signature), std::move(options));
           }),
           py::keep_alive<1, 2>())
      .def("give_up", &Scheduler::give_up);
}

}  // namespace

void bind_models(py::module_& module) {
  bind_signature(module);
  py::class_<Model, std::shared_ptr<Model>>(module, "Model")
      // One model may have several Python objects, each of the class that it was returned as.
      .def("__hash__", [](const Model& self) { return std::hash<const Model*>()(&self); })
      .def(
          "__eq__", [](const Model& self, const Model& other) { return &self == &other; },
          py::is_operator())
      .def_property_readonly("name", &Model::name)
      .def_property_readonly("version", &Model::version)
      .def_property_readonly("is_ready", &Model::is_ready)
      .def_property_readonly("is_decoupled",
                             [](Model& self) { return self.signature().is_decoupled; })
      .def_property_readonly("is_stateful", &Model::is_stateful)
      .def_property_readonly("open_calls", &Model::open_calls)
      .def_property_readonly("backlog", &Model::backlog)
      .def_property_readonly("takes_packets", &Model::takes_packets)
      .def_property_readonly("reads_headers", &Model::reads_headers)
      .def("share_statistics", &Model::share_statistics)
      .def("abandon_all", &Model::abandon_all)
      .def("set_labels", &Model::set_labels)
      .def("take_device_tensors", &Model::take_device_tensors)
      .def("enable_cache", &Model::enable_cache)
      .def_property_readonly("model_quota", &Model::model_quota)
      .def_property_readonly("waiting", &Model::waiting)
      .def_property_readonly("statistics", &Model::statistics);
  bind_scheduler(module);
}

}  // namespace pyruntime
