// An arena is the shared memory from which one process, the server or a worker, allocates tensors.
// Other processes map it to read a tensor, or to overwrite one that nobody else refers to.
#pragma once

#include <memory>

#include "pool/os_handles.h"

namespace pyruntime {

using ArenaId = std::uint64_t;  // never reused

inline constexpr int on_host = -1;  // in place of a GPU's number

// Below this size a tensor is cheaper to copy through a channel than to lend and get back.
inline constexpr std::size_t smallest_pooled_tensor = std::size_t{8} * 1024;

class Arena : public SharedMemory, public std::enable_shared_from_this<Arena> {
 public:
  Arena(ArenaId id, std::size_t size) : SharedMemory("pyruntime-arena", size), id_(id) {}
  Arena(ArenaId id, Descriptor file, Access access)
      : SharedMemory(std::move(file), access), id_(id) {}
  // On a GPU: see pool/slab.h.
  Arena(ArenaId id, Descriptor file, std::size_t size, int device)
      : SharedMemory(std::move(file), size), id_(id), device_(device) {}

  ArenaId id() const { return id_; }
  int device() const { return device_; }
  std::size_t offset_of(const std::byte* address) const {
    return static_cast<std::size_t>(address - data());
  }
  bool contains(const void* address) const {
    return reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(data()) <
           size();
  }
  bool contains(std::size_t offset, std::size_t length) const {
    return offset <= size() && length <= size() - offset;
  }

 private:
  ArenaId id_;
  int device_ = on_host;
};

}  // namespace pyruntime
