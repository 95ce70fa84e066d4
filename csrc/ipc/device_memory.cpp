#include "ipc/device_memory.h"

#include <algorithm>

#include "ipc/worker_memory.h"

namespace pyruntime {
namespace {

// How much of the pinned pool a process takes, once it copies between the host and a GPU.
constexpr std::size_t pinned_bytes = std::size_t{4} << 20;

// Each slab costs its readers a mapping, and the server a descriptor.
constexpr std::size_t default_slab_bytes = std::size_t{16} << 20;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

}  // namespace

class DeviceMemory::MappedSlab final : public Arena {
 public:
  explicit MappedSlab(const SlabInfo& info)
      : Arena(info.id, Descriptor(), info.size, static_cast<int>(info.device)) {}

  std::unique_ptr<cuda::Mapping> mapping;  // another worker's is mapped when first read
  // The rest applies only to our own slabs.
  FreeList free;
  bool is_shared_with_server = false;  // the server has been sent its descriptor
  bool was_used = true;                // since the last trim
};

// A block of one of our own slabs, or an input that we have a BufferHandle to.
class DeviceMemory::PoolBlock final : public Block {
 public:
  PoolBlock(DeviceMemory& owner, MappedSlab& whole, Extent part, BufferHandle buffer_handle,
            Sharing how)
      : Block(whole.data() + part.offset, part.size, &whole),
        memory(owner),
        slab(whole),
        extent(part),
        handle(buffer_handle),
        sharing(how) {}

  DeviceMemory& memory;
  MappedSlab& slab;
  Extent extent;
  BufferHandle handle;  // zero for a block of our own
  Sharing sharing;
  bool is_exposed = false;  // the model can reach it
  bool is_handed_over = false;

  cuda::Address address() const { return slab.mapping->address() + extent.offset; }

 private:
  void destroy() noexcept override {
    if (slab.mapping && sharing == Sharing::exclusive) memory.exclusive_.erase(address());
    if (!is_handed_over) {
      memory.pending_frees_.push_back({&slab, extent, handle});
      memory.is_synchronized_ = false;
    }
    delete this;
  }
};

// The model's one reference to a block, which all its views share.
class DeviceMemory::ModelBuffer final : public cuda::Buffer {
 public:
  explicit ModelBuffer(BufferRef buffer_ref)
      : Buffer(buffer_ref.device(), pool_block_of(buffer_ref).address(), buffer_ref.size()),
        buffer_ref_(std::move(buffer_ref)) {
    PoolBlock& block = pool_block_of(buffer_ref_);
    block.is_exposed = true;
    block.memory.is_synchronized_ = false;
    if (block.sharing == Sharing::exclusive) block.memory.exclusive_[address_] = &block;
  }
  ~ModelBuffer() override { pool_block_of(buffer_ref_).is_exposed = false; }

 private:
  BufferRef buffer_ref_;
};

// In a worker, every BufferRef on a GPU refers to a PoolBlock.
DeviceMemory::PoolBlock& DeviceMemory::pool_block_of(const BufferRef& buffer_ref) {
  return *static_cast<PoolBlock*>(buffer_ref.block());
}

DeviceMemory::DeviceMemory() = default;
DeviceMemory::~DeviceMemory() = default;

void DeviceMemory::count_copy(std::size_t bytes) {
  if (pool_) pool_->host.count_copy(bytes);
}

std::span<std::byte> DeviceMemory::pinned(int device) {
  if (!pinned_.empty() || !pool_) return pinned_;
  UsageTable usage = pool().usage_table.of_pinned();
  if (!usage.try_add(pool().account, pinned_bytes)) return {};
  try {
    pinned_ = cuda::Gpu::at(device).allocate_pinned(pinned_bytes);
  } catch (const Error&) {  // the system can lock no more pages; copies still work without them
    usage.set(pool().account, 0);
  }
  return pinned_;
}

void DeviceMemory::download(const DeviceBytes& from, void* to) {
  cuda::Gpu::at(from.device)
      .download(static_cast<std::byte*>(to), from.address, from.size, pinned(from.device));
  count_copy(from.size);
}

void DeviceMemory::gather(const std::vector<DeviceBytes>& parts, int device, cuda::Address to) {
  cuda::Gpu& gpu = cuda::Gpu::at(device);
  std::vector<cuda::DeviceSegment> same_gpu;
  std::vector<cuda::HostSegment> from_host;
  std::vector<BufferRef> staging;  // for parts on other GPUs
  for (const DeviceBytes& part : parts) {
    if (part.device == device) {
      same_gpu.push_back({to, part.address, part.size});
    } else if (part.device == on_host) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      from_host.push_back({to, reinterpret_cast<const void*>(part.address), part.size});
    } else {
      std::byte* host_copy = staging.emplace_back(BufferRef::on_heap(part.size)).data();
      download(part, host_copy);
      from_host.push_back({to, host_copy, part.size});
    }
    to += part.size;
    count_copy(part.size);
  }
  if (!same_gpu.empty()) gpu.copy(same_gpu);
  if (!from_host.empty()) gpu.upload(from_host, pinned(device));
}

BufferRef DeviceMemory::take_handle(Message& message) {
  const auto handle = message.take<BufferHandle>();
  const auto info = message.take<SlabInfo>();
  const auto extent = message.take<Extent>();
  const auto sharing = message.take<Sharing>();
  auto& slab = creator_of(info.id) == pool().arena ? own_.at(info.id) : others_[info.id];
  if (!slab) slab = std::make_unique<MappedSlab>(info);
  return BufferRef(*new PoolBlock(*this, *slab, extent, handle, sharing));
}

bool DeviceMemory::can_map(const BufferRef& input) const {
  const MappedSlab& slab = pool_block_of(input).slab;
  return slab.mapping || files_.contains(slab.id());
}

DeviceBytes DeviceMemory::bytes_of(const BufferRef& input) {
  MappedSlab& slab = pool_block_of(input).slab;
  if (!slab.mapping) {
    const auto file = files_.find(slab.id());
    if (file == files_.end()) {
      throw Error(Code::unavailable, "the server could not pass on an input's GPU memory");
    }
    const Access access = pool().writes_inputs ? Access::read_write : Access::read_only;
    slab.mapping = cuda::Mapping::import(slab.device(), slab.size(), file->second, access);
    files_.erase(file);
  }
  return {slab.device(), slab.mapping->address() + slab.offset_of(input.data()), input.size()};
}

DeviceMemory::Buffer DeviceMemory::expose(const BufferRef& input, int device) {
  const DeviceBytes bytes = bytes_of(input);
  const bool is_safe = pool_block_of(input).sharing == Sharing::exclusive || !pool().writes_inputs;
  if (is_safe && device == bytes.device) return std::make_shared<ModelBuffer>(input.share());
  Buffer copy = allocate(device, bytes.size);
  if (!copy) copy = cuda::allocate_private(device, bytes.size);
  gather({bytes}, device, copy->address());
  return copy;
}

BufferRef DeviceMemory::capture(const DeviceBytes& bytes, std::size_t alignment) {
  if (bytes.size == 0) return {};
  is_synchronized_ = false;
  if (const auto next = exclusive_.upper_bound(bytes.address); next != exclusive_.begin()) {
    PoolBlock& block = *std::prev(next)->second;
    const std::size_t offset = bytes.address - block.address();
    const bool is_inside = offset + bytes.size <= block.extent.size;
    if (is_inside && bytes.address % alignment == 0 &&
        (block.handle != 0 || share_with_server(block.slab))) {
      return BufferRef(block).slice(offset, bytes.size);
    }
  }
  return copy_later(bytes);
}

BufferRef DeviceMemory::copy_later(const DeviceBytes& bytes) {
  BufferRef copy = new_block(bytes.device, bytes.size);
  if (copy.size() == 0 || !share_with_server(pool_block_of(copy).slab))
    return capture_on_host(bytes);
  copies_[bytes.device].push_back({pool_block_of(copy).address(), bytes.address, bytes.size});
  count_copy(bytes.size);
  is_synchronized_ = false;
  return copy;
}

BufferRef DeviceMemory::capture_on_host(const DeviceBytes& bytes) {
  BufferRef copy = pool().host.allocate(bytes.size);
  download(bytes, copy.data());
  return copy;
}

void DeviceMemory::put_bytes(Outbox& out, const BufferRef& bytes) {
  PoolBlock& block = pool_block_of(bytes);
  if (block.is_exposed) return pool().host.put_bytes(out, copy_later(bytes_of(bytes)));
  if (block.handle != 0) {
    out.put(BytesLocation::handle, block.handle);
  } else {
    out.put(BytesLocation::device_handover);
    out.put(SlabInfo{block.slab.id(), block.slab.size(), block.slab.device()}, block.extent);
    block.is_handed_over = true;
  }
  out.put(Extent{block.slab.offset_of(bytes.data()) - block.extent.offset, bytes.size()});
  is_synchronized_ = false;
}

void DeviceMemory::synchronize() {
  if (is_synchronized_) return;
  if (copies_.empty()) cuda::Gpu::synchronize_all();
  for (const auto& [device, segments] : copies_) cuda::Gpu::at(device).copy(segments);
  copies_.clear();  // not before: if one fails, its block must not be sent as it is
  for (const auto& [slab, extent, handle] : std::exchange(pending_frees_, {})) {
    if (handle != 0) {
      pool().host.release_handle(handle);
    } else {
      slab->free.add(extent);
    }
  }
  is_synchronized_ = true;
}

void DeviceMemory::detach(ArenaId slab) {
  files_.erase(slab);
  others_.erase(slab);
}

DeviceMemory::Buffer DeviceMemory::allocate(int device, std::size_t size) {
  BufferRef block = new_block(device, size);
  return block.size() == 0 ? nullptr : std::make_shared<ModelBuffer>(std::move(block));
}

// Returns an empty BufferRef if the pool is full.
BufferRef DeviceMemory::new_block(int device, std::size_t size) {
  cuda::Gpu::at(device);
  if (!pool_ || size == 0 || size > usage_table(device).limit()) return {};
  BufferRef block = reuse(device, size);
  if (block.size() == 0 && !pending_frees_.empty()) {
    synchronize();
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
  return BufferRef(*new PoolBlock(*this, *best, *extent, 0, Sharing::exclusive)).slice(0, size);
}

bool DeviceMemory::grow(int device, std::size_t size) {
  UsageTable usage = usage_table(device);
  const Account account = pool().account;
  const std::size_t unit = cuda::Mapping::granularity(device);
  // A small pool must still have room for several workers.
  const std::size_t bytes =
      round_up(std::max(size, std::min(default_slab_bytes, usage.limit() / 32)), unit);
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
  const ArenaId id = slab_id(pool().arena, ++last_slab_);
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
    usage.set(pool().account, usage.bytes_of(pool().account) - slab.size());
    if (slab.is_shared_with_server) dropped_.push_back(slab.id());
    return true;
  });
}

void DeviceMemory::trim() {
  synchronize();
  drop_empty_slabs([](const MappedSlab& slab) { return !slab.was_used; });
  for (const auto& [id, slab] : own_) slab->was_used = false;
}

bool DeviceMemory::share_with_server(MappedSlab& slab) {
  if (!slab.is_shared_with_server) {
    slab.is_shared_with_server = send_arena(pool().socket, slab.id(), slab.mapping->share());
  }
  return slab.is_shared_with_server;
}

void DeviceMemory::on_free(ArenaId slab, Extent extent) { own_.at(slab)->free.add(extent); }

}  // namespace pyruntime
