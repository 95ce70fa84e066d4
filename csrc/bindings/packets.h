// The C++ type behind `_core.Packet`, and what the bindings that decode requests share.
#pragma once

#include "bindings/bindings.h"
#include "codec/request_rules.h"
#include "core/packet.h"
#include "engine/engine.h"

namespace pyruntime {

// The KServe integration's use of `PacketTags`. This format means that the tensors are written as
// V1's "instances" or "predictions". The body's tag is the HTTP status that came with it.
inline constexpr std::uint16_t v1_format = 1;

// The GIL guards the reference counts of its buffers: without it, only read the packet.
struct HeldPacket {
  HeldPacket(py::object owner, Packet held) : engine(std::move(owner)), packet(std::move(held)) {}
  HeldPacket(HeldPacket&&) = default;  // spelled out, or pybind11 would take it for copyable

  py::object engine;  // keeps the pool alive for as long as the packet's buffers
  Packet packet;
};

// Calls `work` with the storage that suits its thread.
auto with_storage(Engine& engine, bool is_off_loop, auto work) {
  Storage heap;
  Storage& storage = is_off_loop ? heap : engine.pool();
  return without_gil_if(is_off_loop, [&] { return work(storage); });
}

}  // namespace pyruntime
