#include "core/packet.h"

#include <algorithm>

namespace pyruntime {

Tensors Packet::all_tensors() const {
  Tensors all = share_all(tensors);
  for (const Part& part : parts) {
    for (Tensor& tensor : part.packet.all_tensors()) {
      tensor.name.insert(0, part.key + ".");
      all.push_back(std::move(tensor));
    }
  }
  return all;
}

bool Packet::is_plain() const {
  return status.ok() && body == nullptr && tags.format == 0 &&
         std::ranges::all_of(parts, [](const Part& part) { return part.packet.is_plain(); });
}

std::size_t Packet::bytes() const {
  std::size_t total = body == nullptr ? 0 : body->size();
  for (const Tensor& tensor : tensors) total += tensor.data.size();
  for (const Part& part : parts) total += part.packet.bytes();
  return total;
}

Packet Packet::envelope() const {
  return {context, {}, rows, parameters, outputs, model, version, status, body, tags};
}

Packet Packet::share() const {
  Packet twin = envelope();
  twin.tensors = share_all(tensors);
  for (const Part& part : parts) twin.parts.push_back({part.key, part.packet.share()});
  return twin;
}

}  // namespace pyruntime
