// The C++ type behind `_core.Packet`, for the bindings that take or return one.
#pragma once

#include <pybind11/pybind11.h>

#include "core/packet.h"

namespace pyruntime {

// The KServe integration's use of `PacketTags`. This format means that the tensors are written as
// V1's "instances" or "predictions". The body's tag is the HTTP status that came with it.
inline constexpr std::uint16_t v1_format = 1;

// The GIL guards the reference counts of its buffers: without it, only read the packet.
struct HeldPacket {
  HeldPacket(pybind11::object owner, Packet held)
      : engine(std::move(owner)), packet(std::move(held)) {}
  HeldPacket(HeldPacket&&) = default;  // spelled out, or pybind11 would take it for copyable

  pybind11::object engine;  // keeps the pool alive for as long as the packet's buffers
  Packet packet;
};

}  // namespace pyruntime
