// Binds Model, its signature and its schedulers, which the repository builds from a model's config.
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "engine/engine.h"
#include "scheduler/queue_scheduler.h"
#include "scheduler/sequence/sequence_scheduler.h"

namespace py = pybind11;
using namespace py::literals;

namespace pyruntime {
namespace {

DataType checked_datatype(std::size_t number) {
  const auto type = datatype_numbered(number);
  if (!type) throw py::value_error("unknown datatype");
  return *type;
}

void bind_signature(py::module_& module) {
  py::class_<TensorSpec>(module, "TensorSpec")
      .def(py::init([](std::string name, std::size_t datatype, Shape dims,
                       std::optional<Shape> reshape, bool optional, bool ragged) {
             return TensorSpec{std::move(name), checked_datatype(datatype),
                               std::move(dims), std::move(reshape),
                               optional,        ragged};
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
      .def_readwrite("has_dynamic_batching", &SchedulerOptions::has_dynamic_batching)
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

void add_control(SequenceOptions& self, std::uint8_t kind, std::string name, std::size_t type,
                 std::string_view no, std::string_view yes) {
  Storage heap;
  self.controls.push_back({Control::Kind{kind}, std::move(name), checked_datatype(type),
                           heap.copy(no), heap.copy(yes)});
}

void add_state(SequenceOptions& self, std::string input, std::string output, std::size_t type,
               Shape dims, const Shape& initial_dims, std::optional<std::string_view> data,
               bool is_in_place) {
  Tensor initial{input, checked_datatype(type), initial_dims, {}, {}};
  initial.data = data ? Storage().copy(*data) : blank(initial.type, initial.shape);
  if (const auto problem = size_problem(initial)) throw py::value_error(*problem);
  self.states.push_back({std::move(input), std::move(output), initial.type, std::move(dims),
                         initial_dims, std::move(initial.data), is_in_place});
}

void bind_sequences(py::module_& module) {
  py::class_<SequenceOptions, std::unique_ptr<SequenceOptions>>(module, "SequenceOptions")
      .def(py::init())
      .def_readwrite("is_direct", &SequenceOptions::is_direct)
      .def_readwrite("slots", &SequenceOptions::slots)
      .def_readwrite("min_utilization", &SequenceOptions::min_utilization)
      .def_readwrite("max_delay_us", &SequenceOptions::max_delay_us)
      .def_readwrite("preferred_sizes", &SequenceOptions::preferred_sizes)
      .def_readwrite("preserves_order", &SequenceOptions::preserves_order)
      .def_readwrite("max_idle_us", &SequenceOptions::max_idle_us)
      .def_readwrite("is_iterative", &SequenceOptions::is_iterative)
      .def_readwrite("joins_states", &SequenceOptions::joins_states)
      .def("add_control", &add_control)
      .def("add_state", &add_state);
  module.def(
      "sequence_scheduler",
      [](Engine& engine, std::string name, std::int64_t version, Signature signature,
         SequenceOptions& options) -> std::shared_ptr<Scheduler> {
        return std::make_shared<SequenceScheduler>(engine.core(), std::move(name), version,
                                                   std::move(signature), std::move(options));
      },
      py::keep_alive<0, 1>());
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
  bind_sequences(module);
}

}  // namespace pyruntime
