// Binds the codecs between packets and messages: the V2 protocol's, for pyruntime/graphs/codecs.py,
// and the JSON bodies of KServe's V1 protocol.

#include <algorithm>

#include "bindings/packets.h"
#include "codec/json_writer.h"
#include "codec/kserve_v1.h"
#include "codec/packet_codec.h"
#include "codec/request_rules.h"

namespace pyruntime {
namespace {

using Decode = Packet (*)(const Packet&, const EncodedMessage&, Storage&);

template <Decode decode>
HeldPacket decoded(const HeldPacket& like, const py::buffer& message, Encoding encoding,
                   std::optional<std::size_t> json_size, bool is_off_loop) {
  const py::buffer_info buffer = message.request();  // a bytearray cannot be resized meanwhile
  const std::string_view bytes(static_cast<const char*>(buffer.ptr),
                               static_cast<std::size_t>(buffer.size * buffer.itemsize));
  return {like.engine,
          with_storage(like.engine.cast<Engine&>(), is_off_loop, [&](Storage& storage) {
            return decode(like.packet, {bytes, encoding, json_size}, storage);
          })};
}

py::bytes encode_request(const HeldPacket& held, Encoding encoding, const std::string& model,
                         const std::string& version, bool is_off_loop) {
  const Tensors tensors = held.packet.all_tensors();
  return without_gil_if(is_off_loop, [&] {
    return encode_request_packet(held.packet, tensors, encoding, model, version);
  });
}

py::tuple encode_binary_request(const HeldPacket& held, bool is_off_loop) {
  const Tensors tensors = held.packet.all_tensors();
  const auto [body, json_size] = without_gil_if(
      is_off_loop, [&] { return encode_binary_request_packet(held.packet, tensors); });
  return py::make_tuple(py::bytes(body), json_size);
}

py::bytes encode_response(const HeldPacket& held, Encoding encoding, bool is_off_loop) {
  const Response response{.outputs = held.packet.all_tensors(),
                          .parameters = held.packet.parameters};
  return without_gil_if(is_off_loop,
                        [&] { return encode_response_packet(held.packet, response, encoding); });
}

HeldPacket v1_packet(const HeldPacket& like, Tensors tensors) {
  return {like.engine,
          {.context = like.packet.context,
           .tensors = std::move(tensors),
           .tags = {.format = v1_format}}};
}

HeldPacket decode_v1_body(const HeldPacket& like, std::string_view body, std::string_view key,
                          const std::vector<TensorSpec>& specs, std::string_view sole_name,
                          bool is_off_loop) {
  const auto decode = [&](Storage& to) { return decode_v1(body, key, specs, sole_name, to); };
  return v1_packet(like, with_storage(like.engine.cast<Engine&>(), is_off_loop, decode));
}

py::bytes encode_v1_body(const HeldPacket& held, std::string_view key, bool is_off_loop) {
  return without_gil_if(is_off_loop, [&] {
    std::string out = "{";
    put_json(out, key);
    out += ':';
    encode_v1(held.packet.tensors, out);
    out += '}';
    return out;
  });
}

HeldPacket cast_v1_tensors(const HeldPacket& held, const std::vector<TensorSpec>& specs,
                           bool is_off_loop) {
  Tensors tensors = held.packet.all_tensors();
  for (Tensor& tensor : tensors) {
    const auto spec = std::ranges::find(specs, tensor.name, &TensorSpec::name);
    if (spec == specs.end()) continue;
    tensor.shape = padded_shape(std::move(tensor.shape), spec->dims);
    if (tensor.type == spec->type) continue;
    for_tensor("input", 0, tensor.name, [&] {
      tensor.data = with_storage(held.engine.cast<Engine&>(), is_off_loop, [&](Storage& storage) {
        return cast_v1(tensor, spec->type, storage);
      });
    });
    tensor.type = spec->type;
  }
  return v1_packet(held, std::move(tensors));
}

HeldPacket with_forwarded_headers(const HeldPacket& held, Headers headers) {
  Packet packet = held.packet.share();
  Request request{packet.context, {}, {}};
  forward_header_pairs(request, std::move(headers));
  packet.context = std::move(request.context);
  return {held.engine, std::move(packet)};
}

}  // namespace

void bind_packet_codecs(py::module_& module) {
  py::native_enum<Encoding>(module, "Encoding", "enum.Enum")
      .value("JSON", Encoding::json)
      .value("PROTO", Encoding::proto)
      .finalize();
  module.def("decode_request", &decoded<decode_request_packet>);
  module.def("decode_response", &decoded<decode_response_packet>);
  module.def("encode_request", &encode_request);
  module.def("encode_binary_request", &encode_binary_request);
  module.def("encode_response", &encode_response);

  py::class_<Outline>(module, "Outline")
      .def_readonly("is_object", &Outline::is_object)
      .def_readonly("is_v2", &Outline::is_v2)
      .def_readonly("members", &Outline::members);
  module.def("outline_json", [](std::string_view body, bool is_off_loop) {
    return without_gil_if(is_off_loop, [&] { return outline_json(body); });
  });
  module.def("decode_v1", &decode_v1_body);
  module.def("encode_v1", &encode_v1_body);
  module.def("cast_v1", &cast_v1_tensors);
  module.def("forward_headers", &with_forwarded_headers);
}

}  // namespace pyruntime
