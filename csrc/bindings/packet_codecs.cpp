// Binds the codecs between packets and the V2 protocol's messages, for pyruntime/graphs/codecs.py.
#include <pybind11/native_enum.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/bindings.h"
#include "bindings/packets.h"
#include "codec/packet_codec.h"
#include "engine/engine.h"

namespace py = pybind11;

namespace pyruntime {
namespace {

using Decode = Packet (*)(const Packet&, const EncodedMessage&, Storage&);

template <Decode decode>
HeldPacket decoded(const HeldPacket& like, const py::buffer& message, Encoding encoding,
                   std::optional<std::size_t> json_size, bool is_off_loop) {
  const py::buffer_info buffer = message.request();  // a bytearray cannot be resized meanwhile
  const std::string_view bytes(static_cast<const char*>(buffer.ptr),
                               static_cast<std::size_t>(buffer.size * buffer.itemsize));
  return {like.engine, with_storage(like, is_off_loop, [&](Storage& storage) {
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

py::bytes encode_response(const HeldPacket& held, Encoding encoding, bool is_off_loop) {
  const Response response{.outputs = held.packet.all_tensors(),
                          .parameters = held.packet.parameters};
  return without_gil_if(is_off_loop,
                        [&] { return encode_response_packet(held.packet, response, encoding); });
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
  module.def("encode_response", &encode_response);
}

}  // namespace pyruntime
