// Binds the codec between packets and the JSON bodies of KServe's V1 protocol.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "bindings/bindings.h"
#include "bindings/packets.h"
#include "codec/json_writer.h"
#include "codec/request_rules.h"
#include "codec/v1_codec.h"
#include "engine/engine.h"

namespace py = pybind11;

namespace pyruntime {
namespace {

HeldPacket v1_packet(const HeldPacket& like, Tensors tensors) {
  return {like.engine,
          {.context = like.packet.context,
           .tensors = std::move(tensors),
           .tags = {.format = v1_format}}};
}

HeldPacket decode(const HeldPacket& like, std::string_view body, std::string_view key,
                  const std::vector<TensorSpec>& specs, std::string_view sole_name,
                  bool is_off_loop) {
  return v1_packet(like, with_storage(like, is_off_loop, [&](Storage& storage) {
                     return decode_v1(body, key, specs, sole_name, storage);
                   }));
}

py::bytes encode(const HeldPacket& held, std::string_view key, bool is_off_loop) {
  return without_gil_if(is_off_loop, [&] {
    std::string out = "{";
    put_json(out, key);
    out += ':';
    encode_v1(held.packet.tensors, out);
    out += '}';
    return out;
  });
}

HeldPacket cast(const HeldPacket& held, const std::vector<TensorSpec>& specs, bool is_off_loop) {
  Tensors tensors = held.packet.all_tensors();
  for (Tensor& tensor : tensors) {
    const auto spec = std::ranges::find(specs, tensor.name, &TensorSpec::name);
    if (spec == specs.end()) continue;
    tensor.shape = padded_shape(std::move(tensor.shape), spec->dims);
    if (tensor.type == spec->type) continue;
    try {
      tensor.data = with_storage(held, is_off_loop, [&](Storage& storage) {
        return cast_v1(tensor, spec->type, storage);
      });
    } catch (const Error& error) {
      throw about_tensor(error, "input", 0, tensor.name);
    }
    tensor.type = spec->type;
  }
  return v1_packet(held, std::move(tensors));
}

HeldPacket forward(const HeldPacket& held,
                   const std::vector<std::pair<std::string, std::string>>& headers) {
  Parameters parameters;
  for (const auto& [name, value] : headers) add_parameter(parameters, name, value);
  Packet packet = held.packet.share();
  Request request{packet.context, {}, {}};
  forward_headers(request, parameters);
  packet.context = std::move(request.context);
  return {held.engine, std::move(packet)};
}

}  // namespace

void bind_v1(py::module_& module) {
  py::class_<Outline>(module, "Outline")
      .def_readonly("is_object", &Outline::is_object)
      .def_readonly("is_v2", &Outline::is_v2)
      .def_readonly("members", &Outline::members);
  module.def("outline_json", [](std::string_view body, bool is_off_loop) {
    return without_gil_if(is_off_loop, [&] { return outline_json(body); });
  });
  module.def("decode_v1", &decode);
  module.def("encode_v1", &encode);
  module.def("cast_v1", &cast);
  module.def("forward_headers", &forward);
}

}  // namespace pyruntime
