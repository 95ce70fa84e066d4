#include "cuda/gpu.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "base/text.h"
#include "cuda/copy_tiles.h"

namespace pyruntime::cuda {
namespace {

constexpr Handle default_stream = nullptr;

std::array<std::atomic<Gpu*>, max_gpus> open_gpus;

int count_gpus() {
  int count = 0;
  driver().count_devices(&count);
  return std::min(count, max_gpus);
}

int device_at(int ordinal) {
  int device = 0;
  driver().get_device(&device, ordinal);
  return device;
}

}  // namespace

std::vector<std::size_t> memory_sizes() {
  std::vector<std::size_t> sizes(count_gpus());
  int ordinal = 0;
  for (std::size_t& size : sizes) driver().total_memory(&size, device_at(ordinal++));
  return sizes;
}

int device_of(Address address) {
  constexpr int device_ordinal = 9;  // CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
  int ordinal = 0;
  driver().pointer_attribute(&ordinal, device_ordinal, address);
  return ordinal;
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the driver
Gpu::Scope::~Scope() {
  Handle popped = nullptr;
  driver().pop_context.unchecked(&popped);
}

Gpu::Gpu(int ordinal) { driver().retain_context(&context_, device_at(ordinal)); }

Gpu& Gpu::at(int ordinal) {
  if (ordinal >= 0 && ordinal < max_gpus && open_gpus[ordinal] != nullptr) {
    return *open_gpus[ordinal];
  }
  if (const int count = count_gpus(); ordinal < 0 || ordinal >= count) {
    throw Error(Code::invalid_argument,
                text("there is no GPU ", ordinal, "; this machine's are 0 to ", count - 1));
  }
  return *(open_gpus[ordinal] = new Gpu(ordinal));
}

void Gpu::synchronize_all() {
  for (const Gpu* gpu : open_gpus) {
    if (gpu == nullptr) continue;
    const Scope scope(*gpu);
    driver().synchronize_context();
  }
}

std::span<std::byte> Gpu::allocate_pinned(std::size_t size) const {
  constexpr unsigned portable = 1;  // CU_MEMHOSTALLOC_PORTABLE
  const Scope scope(*this);
  void* address = nullptr;
  driver().allocate_pinned(&address, size, portable);
  return {static_cast<std::byte*>(address), size};
}

Handle Gpu::kernel() {
  if (kernel_) return *kernel_;
  Handle module = nullptr;
  Handle function = nullptr;
  // A driver that is older than the build's nvcc refuses the image.
  if (kernel_image() != nullptr && driver().load_module.unchecked(&module, kernel_image()) == 0) {
    driver().get_function(&function, module, "copy_tiles");
  }
  return kernel_.emplace(function);
}

void Gpu::copy(std::span<const DeviceSegment> segments) {
  synchronize_all();
  const Scope scope(*this);
  if (segments.size() > 1 && kernel() != nullptr) return launch(segments);
  for (const auto& [to, from, size] : segments) {
    if (size != 0) driver().copy(to, from, size, default_stream);
  }
  driver().synchronize_stream(default_stream);
}

void Gpu::launch(std::span<const DeviceSegment> segments) {
  std::vector<TiledSegment> table;
  std::uint64_t tiles = 0;
  for (const auto& [to, from, size] : segments) {
    if (size != 0) table.push_back({to, from, size, tiles});
    tiles += (size + tile_bytes - 1) / tile_bytes;
  }
  if (table.empty()) return;

  const std::size_t bytes = table.size() * sizeof(TiledSegment);
  if (bytes > table_bytes_) {
    if (std::exchange(table_bytes_, 0) != 0) driver().free(table_);
    const std::size_t capacity = std::bit_ceil(std::max<std::size_t>(bytes, 8192));
    driver().allocate(&table_, capacity);
    table_bytes_ = capacity;
  }
  driver().upload(table_, table.data(), bytes, default_stream);
  auto count = static_cast<unsigned>(table.size());
  std::array<void*, 2> arguments{&table_, &count};
  driver().launch(kernel(), static_cast<unsigned>(tiles), 1, 1, threads_per_tile, 1, 1, 0,
                  default_stream, arguments.data(), nullptr);
  driver().synchronize_stream(default_stream);
}

void Gpu::upload(std::span<const HostSegment> segments, std::span<std::byte> pinned) const {
  synchronize_all();
  const Scope scope(*this);
  std::size_t used = 0;
  for (const auto& [to, from, size] : segments) {
    if (pinned.empty()) {
      if (size != 0) driver().upload(to, from, size, default_stream);
      continue;
    }
    // In pieces, so that one travels while the next is being staged.
    for (std::size_t done = 0; done < size;) {
      if (used == pinned.size()) {
        driver().synchronize_stream(default_stream);
        used = 0;
      }
      const std::size_t piece = std::min({size - done, pinned.size() - used, pinned.size() / 8});
      std::memcpy(&pinned[used], static_cast<const std::byte*>(from) + done, piece);
      driver().upload(to + done, &pinned[used], piece, default_stream);
      used += piece;
      done += piece;
    }
  }
  driver().synchronize_stream(default_stream);
}

void Gpu::download(std::byte* to, Address from, std::size_t size,
                   std::span<std::byte> pinned) const {
  if (size == 0) return;
  synchronize_all();
  const Scope scope(*this);
  if (pinned.empty()) {
    driver().download(to, from, size, default_stream);
    return driver().synchronize_stream(default_stream);
  }
  // One half fills while the other is being emptied.
  const std::size_t half = pinned.size() / 2;
  const auto staging = [&](std::size_t at) { return &pinned[at % (2 * half)]; };
  const auto piece = [&](std::size_t at) { return std::min(half, size - at); };
  driver().download(staging(0), from, piece(0), default_stream);
  for (std::size_t at = 0; at < size; at += half) {
    driver().synchronize_stream(default_stream);
    if (const std::size_t next = at + half; next < size) {
      driver().download(staging(next), from + next, piece(next), default_stream);
    }
    std::memcpy(to + at, staging(at), piece(at));
  }
}

}  // namespace pyruntime::cuda
