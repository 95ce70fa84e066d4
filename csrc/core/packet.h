// A packet is what an edge of a graph carries: tensors, a failure, an opaque body, or other packets
// by key. graph/packet_conversion.h converts between packets and models' requests and responses.
#pragma once

#include "core/request.h"

namespace pyruntime {

// A template only so that it can be complete within Packet.
template <typename Whole>
struct Keyed {
  std::string key;
  Whole packet;
};
using Part = Keyed<Packet>;

// Numbers to which an integration gives meaning. The core only copies them. Zero means none.
struct PacketTags {
  // How the tensors are written outside the server. A step's response inherits it from its request.
  std::uint16_t format = 0;
  std::uint16_t body = 0;  // says something about `Packet::body`, and is not inherited
};

struct Packet {
  std::shared_ptr<const Context> context;  // never null
  Tensors tensors{};                       // in order; names may repeat
  std::uint32_t rows = 0;                  // the producer's batch size; zero if it does not batch
  Parameters parameters{};                 // a response's
  std::vector<std::string> outputs{};      // those that a request asks for; empty is all
  std::string model{};                     // whose response this is; empty in a request
  std::int64_t version = 0;
  Status status{};
  // As a client or a remote service wrote it. The core never reads it.
  std::shared_ptr<const std::string> body{};
  PacketTags tags{};
  std::uint32_t port = 0;  // in a callback's answer: which of the node's edges it takes
  std::vector<Part> parts{};

  // The packet's own tensors, and then those of its parts, named KEY.NAME.
  Tensors all_tensors() const {
    Tensors all = share_all(tensors);
    for (const Part& part : parts) {
      for (Tensor& tensor : part.packet.all_tensors()) {
        tensor.name.insert(0, part.key + ".");
        all.push_back(std::move(tensor));
      }
    }
    return all;
  }

  // Whether it is only tensors, with no failure, body or format for a callback to convert.
  bool is_plain() const {
    return status.ok() && body == nullptr && tags.format == 0 &&
           std::ranges::all_of(parts, [](const Part& part) { return part.packet.is_plain(); });
  }

  std::size_t bytes() const {
    std::size_t total = body == nullptr ? 0 : body->size();
    for (const Tensor& tensor : tensors) total += tensor.data.size();
    for (const Part& part : parts) total += part.packet.bytes();
    return total;
  }

  Packet share() const {
    Packet twin = envelope();
    twin.tensors = share_all(tensors);
    for (const Part& part : parts) twin.parts.push_back({part.key, part.packet.share()});
    return twin;
  }

  // A copy without the tensors and the parts.
  Packet envelope() const {
    return {context, {}, rows, parameters, outputs, model, version, status, body, tags};
  }
};

}  // namespace pyruntime
