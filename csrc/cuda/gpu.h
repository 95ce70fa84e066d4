// Copies to, from and within one GPU, for workers. It uses the GPU's primary context, which every
// framework in the process shares.
//
// There are no streams to keep track of. Each copy first waits for all the work that the process
// has queued, whoever queued it, and has finished when it returns.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cuda/driver.h"

namespace pyruntime::cuda {

inline constexpr int max_gpus = 64;

template <typename Source>
struct Segment {
  Address to;
  Source from;
  std::size_t size;
};
using DeviceSegment = Segment<Address>;
using HostSegment = Segment<const void*>;

// The compiled copy kernel, for cuModuleLoadData. Null if the build found no nvcc.
const void* kernel_image();
// The size of each GPU's memory. This creates no context.
std::vector<std::size_t> memory_sizes();
// The GPU that holds this address.
int device_of(Address address);

// All but `synchronize_all` are for one thread at a time.
class Gpu {
 public:
  // Makes the context current, and then puts back the thread's own.
  class [[nodiscard]] Scope {
   public:
    explicit Scope(const Gpu& gpu) { driver().push_context(gpu.context_); }
    explicit Scope(int ordinal) : Scope(at(ordinal)) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();
  };

  // Opened on first use, and never closed.
  static Gpu& at(int ordinal);
  // Waits for those that are open.
  static void synchronize_all();

  // Pinned host memory that every GPU can use. It is never freed.
  std::span<std::byte> allocate_pinned(std::size_t size) const;

  // In one launch, if the build has the kernel and this GPU can run it.
  void copy(std::span<const DeviceSegment> segments);
  // These two go through `pinned`. If that is empty, the driver finds a slower way.
  void upload(std::span<const HostSegment> segments, std::span<std::byte> pinned) const;
  void download(std::byte* to, Address from, std::size_t size, std::span<std::byte> pinned) const;

 private:
  explicit Gpu(int ordinal);

  Handle kernel();
  void launch(std::span<const DeviceSegment> segments);

  Handle context_ = nullptr;
  std::optional<Handle> kernel_;  // null if there is none to be had
  Address table_ = 0;             // the kernel's list of segments
  std::size_t table_bytes_ = 0;
};

}  // namespace pyruntime::cuda
