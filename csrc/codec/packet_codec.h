// A packet as a message of the V2 protocol, for remote services and for Kafka.
//
// As with the codecs beneath them, any thread may run these on a heap Storage. They take no
// reference to a packet's buffers, and throw Error for a message that cannot be read or written.
#pragma once

#include <charconv>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "codec/grpc_framing.h"
#include "codec/infer.h"
#include "codec/request_rules.h"
#include "core/packet.h"

namespace pyruntime {

// A packet may reach Python, or another message, without passing a model's signature.
inline void check_sizes(const Tensors& tensors, std::string_view role) {
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (auto problem = size_problem(tensors[index])) {
      throw about_tensor({Code::invalid_argument, std::move(*problem)}, role, index,
                         tensors[index].name);
    }
  }
}

// Other servers' versions may be any text, and then count as none.
inline std::int64_t version_number(std::string_view version) {
  std::int64_t number = 0;
  const char* end = version.data() + version.size();
  return std::from_chars(version.data(), end, number).ptr == end ? number : 0;
}

enum class Encoding : std::uint8_t { json, proto };

struct EncodedMessage {
  std::string_view bytes;
  Encoding encoding = Encoding::json;
  std::optional<std::size_t> json_size{};  // Inference-Header-Content-Length
};

// The context is the message's, with the headers and the key of `like`'s.
inline Packet decode_request_packet(const Packet& like, const EncodedMessage& message,
                                    Storage& storage) {
  DecodedRequest decoded = message.encoding == Encoding::json
                               ? decode_infer_json(message.bytes, message.json_size, storage)
                               : decode_infer_proto(copy_message(message.bytes, storage), storage);
  if (decoded.is_raw || !decoded.shared_inputs.empty() || !decoded.format.shared_outputs.empty() ||
      !decoded.format.classified_outputs.empty()) {
    refuse("raw binary requests, shared memory and classification work only at a model's infer ",
           "route and ModelInfer");
  }
  check_sizes(decoded.request.inputs, "input");
  auto context = std::make_shared<Context>(*decoded.request.context);
  context->headers = like.context->headers;
  context->key = like.context->key;
  context->server_id = like.context->server_id;
  context->origin = like.context->origin;
  context->is_from_shared_batch = like.context->is_from_shared_batch;
  return {.context = std::move(context),
          .tensors = std::move(decoded.request.inputs),
          .outputs = std::move(decoded.request.outputs)};
}

// The context is `like`'s. Its id, if it has none, is the message's.
inline Packet decode_response_packet(const Packet& like, const EncodedMessage& message,
                                     Storage& storage) {
  DecodedResponse decoded =
      message.encoding == Encoding::json
          ? decode_response_json(message.bytes, message.json_size, storage)
          : decode_response_proto(copy_message(message.bytes, storage), storage);
  check_sizes(decoded.outputs, "output");
  Packet packet{.context = like.context,
                .tensors = std::move(decoded.outputs),
                .parameters = std::move(decoded.parameters),
                .model = decoded.model.empty() ? like.model : decoded.model,
                .version = version_number(decoded.version)};
  if (like.context->id.empty() && !decoded.id.empty()) {
    auto context = std::make_shared<Context>(*like.context);
    context->id = std::move(decoded.id);
    packet.context = std::move(context);
  }
  return packet;
}

// `tensors` are the packet's `all_tensors`, which only the loop's thread may take.
inline std::string encode_request_packet(const Packet& packet, const Tensors& tensors,
                                         Encoding encoding, std::string_view model,
                                         std::string_view version) {
  const Parameters parameters = protocol_parameters_of(*packet.context);
  const OutgoingRequest request{model,      version, packet.context->id,
                                parameters, tensors, packet.outputs};
  std::string out;
  if (encoding == Encoding::json) {
    encode_request_json(request, out);
  } else {
    encode_request_proto(request, out);
  }
  return out;
}

// The same as JSON that sends and asks for binary tensors. Returns the size of the JSON part too.
inline std::pair<std::string, std::size_t> encode_binary_request_packet(const Packet& packet,
                                                                        const Tensors& tensors) {
  const Parameters parameters = protocol_parameters_of(*packet.context);
  std::string out;
  const std::size_t json_size = encode_request_json(
      {{}, {}, packet.context->id, parameters, tensors, packet.outputs, true}, out);
  return {std::move(out), json_size};
}

// `response` has the packet's `all_tensors` and its parameters.
inline std::string encode_response_packet(const Packet& packet, const Response& response,
                                          Encoding encoding) {
  const ReplyHeader header{packet.model, packet.version, packet.context->id};
  std::string out;
  if (encoding == Encoding::json) {
    encode_infer_json(header, {}, response, out);
  } else {
    encode_infer_proto(header, response, out);
  }
  return out;
}

}  // namespace pyruntime
