// DeviceMemory's own slabs: making them, allocating from them, and dropping them.
#include <algorithm>

#include "ipc/arena_socket.h"
#include "ipc/device_holdings.h"

namespace pyruntime {
namespace {

// Each slab costs its readers a mapping, and the server a descriptor.
constexpr std::size_t usual_slab = std::size_t{16} << 20;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

DeviceMemory::Buffer DeviceMemory::allocate(int device, std::size_t size) {
  BufferRef block = new_block(device, size);
  return block.size() == 0 ? nullptr : std::make_shared<Shown>(std::move(block));
}

// No bytes if the pool is full.
BufferRef DeviceMemory::new_block(int device, std::size_t size) {
  cuda::Gpu::at(device);
  if (!membership_ || size == 0 || size > usage_table(device).limit()) return {};
  BufferRef block = reuse(device, size);
  if (block.size() == 0 && !cooling_.empty()) {
    settle();
    block = reuse(device, size);
  }
  if (block.size() != 0) return block;
  if (!grow(device, size)) {
    // Our own slabs, empty but too small, may be what is in the way.
    drop_empty_slabs([&](const MappedSlab& slab) { return slab.device() == device; });
    if (!grow(device, size)) return {};
  }
  return reuse(device, size);
}

// From the smallest slab that has room, so that a small tensor does not keep a large slab.
BufferRef DeviceMemory::reuse(int device, std::size_t size) {
  const std::size_t rounded = round_up(size, device_block);
  MappedSlab* best = nullptr;
  for (const auto& [id, slab] : own_) {
    const bool has_room = slab->device() == device && slab->free.largest() >= rounded;
    if (has_room && (best == nullptr || slab->size() < best->size())) best = slab.get();
  }
  const std::optional<Extent> extent = best == nullptr ? std::nullopt : best->free.take(rounded);
  if (!extent) return {};
  best->was_used = true;
  return BufferRef(*new Holding(*this, *best, *extent, 0, Sharing::exclusive)).slice(0, size);
}

bool DeviceMemory::grow(int device, std::size_t size) {
  UsageTable usage = usage_table(device);
  const Account account = membership().account;
  const std::size_t unit = cuda::Mapping::granularity(device);
  // A small pool must still have room for several workers.
  const std::size_t bytes =
      round_up(std::max(size, std::min(usual_slab, usage.limit() / 32)), unit);
  const std::size_t before = usage.bytes_of(account);
  if (!usage.try_add(account, bytes)) return false;

  std::unique_ptr<cuda::Mapping> mapping;
  try {
    mapping = cuda::Mapping::create(device, bytes);
  } catch (const Error&) {
    usage.set(account, before);
    throw;
  }
  if (!mapping) {
    usage.set(account, before);
    return false;
  }
  const ArenaId id = slab_id(membership().arena, ++last_slab_);
  MappedSlab& slab = *(own_[id] = std::make_unique<MappedSlab>(SlabInfo{id, bytes, device}));
  slab.mapping = std::move(mapping);
  slab.free.add({0, bytes});
  return true;
}

void DeviceMemory::drop_empty_slabs(auto is_chosen) {
  std::erase_if(own_, [&](const auto& entry) {
    const MappedSlab& slab = *entry.second;
    if (slab.free.bytes() != slab.size() || !is_chosen(slab)) return false;
    UsageTable usage = usage_table(slab.device());
    usage.set(membership().account, usage.bytes_of(membership().account) - slab.size());
    if (slab.is_announced) dropped_.push_back(slab.id());
    return true;
  });
}

void DeviceMemory::trim() {
  settle();
  drop_empty_slabs([](const MappedSlab& slab) { return !slab.was_used; });
  for (const auto& [id, slab] : own_) slab->was_used = false;
}

bool DeviceMemory::announce(MappedSlab& slab) {
  if (!slab.is_announced) {
    slab.is_announced = send_arena(membership().socket, slab.id(), slab.mapping->share());
  }
  return slab.is_announced;
}

void DeviceMemory::put_dropped_slabs(ExportQueue& out) {
  out.put(dropped_.size());
  for (const ArenaId id : dropped_) out.put(id);
  dropped_.clear();
}

void DeviceMemory::on_free(ArenaId slab, Extent extent) { own_.at(slab)->free.add(extent); }

}  // namespace pyruntime
