// Owning wrappers for the GPU memory that a worker uses: private allocations, clients' IPC handles,
// and mappings that are shared between workers.
#pragma once

#include <memory>
#include <string_view>

#include "cuda/gpu.h"
#include "pool/os_handles.h"

namespace pyruntime::cuda {

// Bytes on a GPU, which stay valid for as long as this does.
class Buffer {
 public:
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  virtual ~Buffer() = default;

  Address address() const { return address_; }
  std::size_t size() const { return size_; }

 protected:
  Buffer(int device, Address address, std::size_t size)
      : device_(device), address_(address), size_(size) {}

  int device_;
  Address address_;
  std::size_t size_;
};

// Memory that no other process can see.
std::shared_ptr<Buffer> allocate_private(int device, std::size_t size);
// The whole allocation behind another process's cudaIpcMemHandle_t.
std::shared_ptr<Buffer> open_ipc(int device, std::string_view handle);

// Memory that processes share through a descriptor. It lives until the last of its descriptors and
// mappings has gone, even if the process that made it dies first.
class Mapping final : public Buffer {
 public:
  // What a size must be a multiple of.
  static std::size_t granularity(int device);
  // Null if the GPU is out of memory.
  static std::unique_ptr<Mapping> create(int device, std::size_t size);
  static std::unique_ptr<Mapping> import(int device, std::size_t size, const Descriptor& file,
                                         Access access);
  // No queued work may still use it.
  ~Mapping() override;

  Descriptor share() const;

 private:
  Mapping(int device, std::size_t size, Allocation allocation)
      : Buffer(device, 0, size), allocation_(allocation) {}

  static std::unique_ptr<Mapping> map(int device, std::size_t size, Allocation allocation,
                                      Access access);

  Allocation allocation_;
  bool is_mapped_ = false;
};

}  // namespace pyruntime::cuda
