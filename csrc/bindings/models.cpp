// Binds Model, its signature and its schedulers, which the repository builds from a model's config.

#include "bindings/bindings.h"
#include "engine/engine.h"
#include "scheduler/queue_scheduler.h"
#include "scheduler/sequence/sequence_scheduler.h"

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

// From a `ModelQueuePolicy` message.
QueuePolicy read_policy(py::handle from) {
  QueuePolicy policy{.delays = from.attr("timeout_action").equal(from.attr("DELAY"))};
  read(from, "default_timeout_microseconds", policy.timeout_us);
  read(from, "allow_timeout_override", policy.allows_override);
  read(from, "max_queue_size", policy.max_size);
  return policy;
}

// From a `Padding` of pyruntime/common/padding.py, or None.
Padding read_padding(py::handle from) {
  Padding padding;
  if (from.is_none()) return padding;
  for (const auto [name, input] : py::dict(from.attr("inputs"))) {
    padding.inputs.push_back({name.cast<std::string>(), input.attr("axis").cast<std::size_t>()});
  }
  read(from, "max_length", padding.max_length);
  read(from, "max_tokens", padding.max_tokens);
  return padding;
}

// From a `ModelDynamicBatching` message, or None.
SchedulerOptions read_batching(py::handle from, py::handle padding) {
  if (from.is_none()) return {};
  SchedulerOptions options{.has_dynamic_batching = true, .padding = read_padding(padding)};
  read(from, "preferred_batch_size", options.preferred_sizes);
  read(from, "max_queue_delay_microseconds", options.max_delay_us);
  read(from, "preserve_ordering", options.preserves_order);
  read(from, "priority_levels", options.priority_levels);
  read(from, "default_priority_level", options.default_priority);
  options.default_policy = read_policy(from.attr("default_queue_policy"));
  for (const auto [level, policy] : py::dict(from.attr("priority_queue_policy"))) {
    options.policies[level.cast<std::uint64_t>()] = read_policy(policy);
  }
  return options;
}

void bind_scheduler(py::module_& module) {
  py::class_<Scheduler, Model, std::shared_ptr<Scheduler>>(module, "Scheduler")
      .def(py::init([](Engine& engine, std::string name, std::int64_t version, Signature signature,
                       py::handle batching, py::handle padding) -> std::shared_ptr<Scheduler> {
             return std::make_shared<QueueScheduler>(engine.core(), std::move(name), version,
                                                     std::move(signature),
                                                     read_batching(batching, padding));
           }),
           "engine"_a, "name"_a, "version"_a, "signature"_a, "batching"_a, "padding"_a = py::none(),
           py::keep_alive<1, 2>())
      .def(
          "when_backlogged",
          [](Scheduler& self, std::optional<py::function> callback) {
            if (!callback) return self.when_backlogged(nullptr);
            self.when_backlogged([call = std::move(*callback)] { guarded(call, [&] { call(); }); });
          })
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

// From a `ModelSequenceBatching` message. Python then adds the controls and the states.
SequenceOptions read_sequence_batching(py::handle from, std::uint32_t slots, bool joins_states) {
  const bool is_direct = !from.attr("HasField")("oldest").cast<bool>();
  SequenceOptions options{.is_direct = is_direct, .slots = slots, .joins_states = joins_states};
  read(from.attr("direct"), "minimum_slot_utilization", options.min_utilization);
  read(from.attr(is_direct ? "direct" : "oldest"), "max_queue_delay_microseconds",
       options.max_delay_us);
  read(from.attr("oldest"), "preferred_batch_size", options.preferred_sizes);
  read(from.attr("oldest"), "preserve_ordering", options.preserves_order);
  read(from, "max_sequence_idle_microseconds", options.max_idle_us);
  read(from, "iterative_sequence", options.is_iterative);
  return options;
}

void bind_sequences(py::module_& module) {
  py::class_<SequenceOptions, std::unique_ptr<SequenceOptions>>(module, "SequenceOptions")
      .def(py::init(&read_sequence_batching), "batching"_a, "slots"_a, "joins_states"_a)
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
