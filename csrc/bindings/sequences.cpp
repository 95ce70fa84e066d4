// Describing a sequence batcher to the core.
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "engine/engine.h"
#include "scheduler/sequence/controls.h"
#include "scheduler/sequence/sequence_scheduler.h"

namespace py = pybind11;

namespace pyruntime {
namespace {

DataType datatype(std::size_t number) {
  const auto type = datatype_numbered(number);
  if (!type) throw py::value_error("unknown datatype");
  return *type;
}

void add_control(SequenceOptions& self, std::uint8_t kind, std::string name, std::size_t type,
                 std::string_view no, std::string_view yes) {
  Storage heap;
  self.controls.push_back(
      {Control::Kind{kind}, std::move(name), datatype(type), heap.copy(no), heap.copy(yes)});
}

void add_state(SequenceOptions& self, std::string input, std::string output, std::size_t type,
               Shape dims, const Shape& initial_dims, std::optional<std::string_view> data,
               bool is_in_place) {
  Tensor initial{input, datatype(type), initial_dims, {}, {}};
  initial.data = data ? Storage().copy(*data) : blank(initial.type, initial.shape);
  if (const auto problem = size_problem(initial)) throw py::value_error(*problem);
  self.states.push_back({std::move(input), std::move(output), initial.type, std::move(dims),
                         initial_dims, std::move(initial.data), is_in_place});
}

}  // namespace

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

}  // namespace pyruntime
