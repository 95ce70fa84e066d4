// Binds Packet, Context and Tensor, the immutable values that callback nodes work on.
#include "bindings/packets.h"

#include "base/text.h"
#include "core/completion_tracker.h"

namespace pyruntime {
namespace {

struct HeldTensor {
  py::object engine;  // none for bytes on the heap
  Tensor tensor;
};

py::dict to_dict(const Parameters& parameters) {
  py::dict values;
  for (const auto& [name, value] : parameters) {
    const auto* words = std::get_if<std::string>(&value);
    values[lossy_str(name)] = words ? lossy_str(*words) : py::cast(value);
  }
  return values;
}

Parameters from_dict(const py::dict& values) {
  Parameters parameters;
  for (const auto [name, value] : values) {
    parameters.push_back({name.cast<std::string>(), value.cast<Value>()});
  }
  return parameters;
}

// The keywords of a `replace`.
class Changes {
 public:
  explicit Changes(py::kwargs given) : left_(std::move(given)) {}

  // Null if it was not given.
  py::object take(const char* name) {
    return left_.contains(name) ? left_.attr("pop")(name) : py::object();
  }
  template <typename Field>
  void apply(const char* name, Field& field) {
    if (const py::object value = take(name)) field = value.cast<Field>();
  }
  void apply(const char* name, Parameters& field) {
    if (const py::object value = take(name)) field = from_dict(value);
  }
  void require_all_used() const {
    if (!left_.empty()) throw py::type_error(py::str("no such field: {}").format(py::list(left_)));
  }

 private:
  py::kwargs left_;
};

void bind_context(py::module_& module) {
  py::class_<Context, std::shared_ptr<Context>>(module, "Context")
      .def(py::init())
      .def_property_readonly("id", [](const Context& self) { return lossy_str(self.id); })
      .def_property_readonly("parameters",
                             [](const Context& self) { return to_dict(self.parameters); })
      .def_property_readonly("headers",
                             [](const Context& self) { return byte_pairs(self.headers); })
      .def_readonly("tracker", &Context::tracker)
      .def_property_readonly("sequence_id",
                             [](const Context& self) -> py::object {
                               const auto* name = std::get_if<std::string>(&self.sequence_id);
                               return name ? lossy_str(*name) : py::cast(self.sequence_id);
                             })
      .def_property_readonly("key", [](const Context& self) { return py::bytes(self.key); })
      .def_readonly("server_id", &Context::server_id)
      .def_readonly("is_from_shared_batch", &Context::is_from_shared_batch)
      .def("replace", [](const Context& self, py::kwargs given) {
        auto context = std::make_shared<Context>(self);
        Changes changes(std::move(given));
        changes.apply("id", context->id);
        changes.apply("parameters", context->parameters);
        changes.apply("headers", context->headers);
        changes.apply("key", context->key);
        changes.apply("tracker", context->tracker);
        changes.require_all_used();
        return context;
      });
}

HeldTensor new_tensor(std::string name, std::string_view datatype, Shape shape,
                      std::string_view data, const py::dict& parameters) {
  const std::optional<DataType> type = datatype_named(datatype);
  if (!type) throw Error(Code::invalid_argument, text("unknown datatype '", datatype, "'"));
  Tensor tensor{std::move(name), *type, std::move(shape), Storage().copy(data),
                from_dict(parameters)};
  if (const auto problem = size_problem(tensor)) {
    throw Error(Code::invalid_argument, text("tensor '", tensor.name, "': ", *problem));
  }
  return {py::none(), std::move(tensor)};
}

void bind_tensor(py::module_& module) {
  py::class_<HeldTensor>(module, "Tensor", py::buffer_protocol())
      .def(py::init(&new_tensor), "name"_a, "datatype"_a, "shape"_a, "data"_a,
           "parameters"_a = py::dict())
      .def_buffer([](const HeldTensor& self) {
        const BufferRef& data = self.tensor.data;
        return py::buffer_info(reinterpret_cast<const std::uint8_t*>(data.data()),
                               static_cast<py::ssize_t>(data.size()));
      })
      .def_property_readonly("name",
                             [](const HeldTensor& self) { return lossy_str(self.tensor.name); })
      .def_property_readonly("datatype",
                             [](const HeldTensor& self) { return name_of(self.tensor.type); })
      .def_property_readonly("shape", [](const HeldTensor& self) { return self.tensor.shape; })
      .def_property_readonly("data", [](const py::object& self) { return py::memoryview(self); })
      .def_property_readonly("parameters",
                             [](const HeldTensor& self) { return to_dict(self.tensor.parameters); })
      .def("renamed", [](const HeldTensor& self, std::string name) {
        HeldTensor twin{self.engine, self.tensor.share()};
        twin.tensor.name = std::move(name);
        return twin;
      });
}

HeldPacket replace(const HeldPacket& self, py::kwargs given) {
  Packet packet = self.packet.share();
  Changes changes(std::move(given));
  if (const py::object context = changes.take("context")) {
    packet.context = context.cast<std::shared_ptr<Context>>();
  }
  if (const py::object tensors = changes.take("tensors")) {
    packet.tensors.clear();
    for (const py::handle one : tensors) {
      packet.tensors.push_back(one.cast<const HeldTensor&>().tensor.share());
    }
  }
  if (const py::object body = changes.take("body")) {
    packet.body =
        body.is_none() ? nullptr : std::make_shared<std::string>(body.cast<std::string>());
  }
  if (const py::object parts = changes.take("parts")) {
    packet.parts.clear();
    for (const py::handle part : parts) {
      const auto [key, one] = part.cast<std::pair<std::string, const HeldPacket*>>();
      packet.parts.push_back({key, one->packet.share()});
    }
  }
  changes.apply("parameters", packet.parameters);
  changes.apply("outputs", packet.outputs);
  changes.apply("model", packet.model);
  if (const py::object is_v1 = changes.take("is_v1")) {
    packet.tags.format = is_v1.cast<bool>() ? v1_format : 0;
  }
  changes.apply("code", packet.status.code);
  changes.apply("message", packet.status.message);
  changes.apply("http_status", packet.tags.body);
  changes.require_all_used();
  return {self.engine, std::move(packet)};
}

py::list tensors_of(const HeldPacket& self) {
  py::list tensors;
  for (Tensor& one : self.packet.all_tensors()) {
    tensors.append(HeldTensor{self.engine, std::move(one)});
  }
  return tensors;
}

py::list parts_of(const HeldPacket& self) {
  py::list parts;
  for (const auto& [key, packet] : self.packet.parts) {
    parts.append(py::make_tuple(key, HeldPacket{self.engine, packet.share()}));
  }
  return parts;
}

void bind_packet(py::module_& module) {
  using Self = const HeldPacket&;
  py::class_<HeldPacket>(module, "Packet")
      .def(py::init([](Engine& engine, std::shared_ptr<Context> context) {
        return HeldPacket{py::cast(&engine), {std::move(context)}};
      }))
      .def_readonly("engine", &HeldPacket::engine)
      .def_property_readonly(
          "context",
          [](Self self) { return std::const_pointer_cast<Context>(self.packet.context); })
      .def_property_readonly("tensors", &tensors_of)
      .def_property_readonly("parameters",
                             [](Self self) { return to_dict(self.packet.parameters); })
      .def_property_readonly("outputs", [](Self self) { return self.packet.outputs; })
      .def_property_readonly("model", [](Self self) { return lossy_str(self.packet.model); })
      .def_property_readonly("version", [](Self self) { return self.packet.version; })
      .def_property_readonly("is_v1",
                             [](Self self) { return self.packet.tags.format == v1_format; })
      .def_property_readonly("code", [](Self self) { return self.packet.status.code; })
      .def_property_readonly("message",
                             [](Self self) { return lossy_str(self.packet.status.message); })
      .def_property_readonly("body",
                             [](Self self) -> py::object {
                               if (!self.packet.body) return py::none();
                               return py::bytes(*self.packet.body);
                             })
      .def_property_readonly("http_status", [](Self self) { return self.packet.tags.body; })
      .def_property_readonly("parts", &parts_of)
      .def_property_readonly("is_plain", [](Self self) { return self.packet.is_plain(); })
      .def_property_readonly("nbytes", [](Self self) { return self.packet.bytes(); })
      .def("replace", &replace);
}

}  // namespace

void bind_packets(py::module_& module) {
  bind_context(module);
  bind_tensor(module);
  bind_packet(module);
}

}  // namespace pyruntime
