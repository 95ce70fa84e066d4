// A packet as a message of the V2 protocol, for remote services and for Kafka.
//
// As with the codecs beneath them, any thread may run these on a heap Storage. They take no
// reference to a packet's buffers, and throw Error for a message that cannot be read or written.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "core/packet.h"

namespace pyruntime {

enum class Encoding : std::uint8_t { json, proto };

struct EncodedMessage {
  std::string_view bytes;
  Encoding encoding = Encoding::json;
  std::optional<std::size_t> json_size{};  // Inference-Header-Content-Length
};

// The context is the message's, with the headers and the key of `like`'s.
Packet decode_request_packet(const Packet& like, const EncodedMessage& message, Storage& storage);
// The context is `like`'s. Its id, if it has none, is the message's.
Packet decode_response_packet(const Packet& like, const EncodedMessage& message, Storage& storage);

// `tensors` are the packet's `all_tensors`, which only the loop's thread may take.
std::string encode_request_packet(const Packet& packet, const Tensors& tensors, Encoding encoding,
                                  std::string_view model, std::string_view version);
// `response` has the packet's `all_tensors` and its parameters.
std::string encode_response_packet(const Packet& packet, const Response& response,
                                   Encoding encoding);

}  // namespace pyruntime
