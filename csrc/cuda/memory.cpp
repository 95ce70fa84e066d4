#include "cuda/memory.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace pyruntime::cuda {
namespace {

constexpr int out_of_memory = 2;

// For destructors. In a forked child, and as the process ends, the driver refuses every call.
void try_on(int device, auto work) noexcept {
  try {
    const Gpu::Scope scope(device);
    work();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

// Memory that one driver call frees, once the work that may use it is done.
class SingleAllocation final : public Buffer {
 public:
  SingleAllocation(int device, Address address, std::size_t size,
                   const Function<Address>& free_function)
      : Buffer(device, address, size), free_function_(free_function) {}
  ~SingleAllocation() override {
    try_on(device_, [&] {
      Gpu::synchronize_all();
      free_function_(address_);
    });
  }

  void measure() {
    Address base = 0;
    driver().address_range(&base, &size_, address_);
    size_ -= address_ - base;
  }

 private:
  const Function<Address>& free_function_;
};

}  // namespace

std::shared_ptr<Buffer> allocate_private(int device, std::size_t size) {
  const Gpu::Scope scope(device);
  Address address = 0;
  driver().allocate(&address, std::max<std::size_t>(size, 1));
  return std::make_shared<SingleAllocation>(device, address, size, driver().free);
}

std::shared_ptr<Buffer> open_ipc(int device, std::string_view handle) {
  constexpr unsigned lazy_peer_access = 1;  // CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
  IpcHandle raw{};
  if (handle.size() != raw.bytes.size()) {
    throw Error(Code::invalid_argument,
                text("a CUDA IPC handle has 64 bytes, not ", handle.size()));
  }
  std::ranges::copy(handle, raw.bytes.begin());
  const Gpu::Scope scope(device);
  Address address = 0;
  driver().open_ipc(&address, raw, lazy_peer_access);
  auto whole = std::make_shared<SingleAllocation>(device, address, 0, driver().close_ipc);
  whole->measure();
  return whole;
}

std::size_t Mapping::granularity(int device) {
  constexpr int minimum = 0;  // CU_MEM_ALLOC_GRANULARITY_MINIMUM
  const Gpu::Scope scope(device);
  const AllocationProperties properties{.location = {.device = device}};
  std::size_t size = 0;
  driver().granularity(&size, &properties, minimum);
  return size;
}

std::unique_ptr<Mapping> Mapping::create(int device, std::size_t size) {
  const Gpu::Scope scope(device);
  const AllocationProperties properties{.location = {.device = device}};
  Allocation allocation = 0;
  const int result = driver().create.unchecked(&allocation, size, &properties, 0);
  if (result == out_of_memory) return nullptr;
  check(result, "cuMemCreate");
  return map(device, size, allocation, Access::read_write);
}

std::unique_ptr<Mapping> Mapping::import(int device, std::size_t size, const Descriptor& file,
                                         Access access) {
  const Gpu::Scope scope(device);
  Allocation allocation = 0;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): this is how the driver takes a descriptor
  void* number = reinterpret_cast<void*>(static_cast<std::uintptr_t>(file.get()));
  driver().import_allocation(&allocation, number, posix_descriptor);
  return map(device, size, allocation, access);
}

std::unique_ptr<Mapping> Mapping::map(int device, std::size_t size, Allocation allocation,
                                      Access access) {
  constexpr int read = 1;  // CU_MEM_ACCESS_FLAGS_PROT_READ
  constexpr int read_write = 3;
  std::unique_ptr<Mapping> mapping(new Mapping(device, size, allocation));
  driver().reserve(&mapping->address_, size, 0, 0, 0);
  driver().map(mapping->address_, size, 0, allocation, 0);
  mapping->is_mapped_ = true;
  const AccessRule rule{{.device = device}, access == Access::read_only ? read : read_write};
  driver().set_access(mapping->address_, size, &rule, 1);
  return mapping;
}

Mapping::~Mapping() {
  try_on(device_, [&] {
    if (is_mapped_) driver().unmap(address_, size_);
    if (address_ != 0) driver().unreserve(address_, size_);
    driver().release(allocation_);
  });
}

Descriptor Mapping::share() const {
  const Gpu::Scope scope(device_);
  int fd = -1;
  driver().export_allocation(&fd, allocation_, posix_descriptor, 0);
  return Descriptor(fd);
}

}  // namespace pyruntime::cuda
