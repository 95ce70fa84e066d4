#include "ipc/device_memory.h"

#include "ipc/device_holdings.h"
#include "ipc/worker_memory.h"

namespace pyruntime {
namespace {

// What a process takes of the pinned pool, once it copies between the host and a GPU.
constexpr std::size_t pinned_bytes = std::size_t{4} << 20;

}  // namespace

DeviceMemory::DeviceMemory() = default;
DeviceMemory::~DeviceMemory() = default;

DeviceMemory::Membership& DeviceMemory::membership() {
  if (!membership_) throw Error(Code::internal, "the worker has not joined the pool");
  return *membership_;
}

void DeviceMemory::count_copy(std::size_t bytes) {
  if (membership_) membership_->host.count_copy(bytes);
}

std::span<std::byte> DeviceMemory::pinned(int device) {
  if (!pinned_.empty() || !membership_) return pinned_;
  UsageTable usage = membership().usage_table.of_pinned();
  if (!usage.try_add(membership().account, pinned_bytes)) return {};
  try {
    pinned_ = cuda::Gpu::at(device).allocate_pinned(pinned_bytes);
  } catch (const Error&) {  // the system will lock no more pages, and copies work without
    usage.set(membership().account, 0);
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
  std::vector<cuda::DeviceSegment> near;
  std::vector<cuda::HostSegment> far;
  std::vector<BufferRef> stopovers;  // for parts on other GPUs
  for (const DeviceBytes& part : parts) {
    if (part.device == device) {
      near.push_back({to, part.address, part.size});
    } else if (part.device == on_host) {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      far.push_back({to, reinterpret_cast<const void*>(part.address), part.size});
    } else {
      std::byte* stopover = stopovers.emplace_back(BufferRef::on_heap(part.size)).data();
      download(part, stopover);
      far.push_back({to, stopover, part.size});
    }
    to += part.size;
    count_copy(part.size);
  }
  if (!near.empty()) gpu.copy(near);
  if (!far.empty()) gpu.upload(far, pinned(device));
}

BufferRef DeviceMemory::take_loan(Message& message) {
  const auto loan = message.take<LoanId>();
  const auto facts = message.take<SlabInfo>();
  const auto extent = message.take<Extent>();
  const auto sharing = message.take<Sharing>();
  auto& slab = maker_of(facts.id) == membership().arena ? own_.at(facts.id) : others_[facts.id];
  if (!slab) slab = std::make_unique<MappedSlab>(facts);
  return BufferRef(*new Holding(*this, *slab, extent, loan, sharing));
}

bool DeviceMemory::can_map(const BufferRef& input) const {
  const MappedSlab& slab = holding_of(input).slab;
  return slab.mapping || files_.contains(slab.id());
}

DeviceBytes DeviceMemory::bytes_of(const BufferRef& input) {
  MappedSlab& slab = holding_of(input).slab;
  if (!slab.mapping) {
    const auto file = files_.find(slab.id());
    if (file == files_.end()) {
      throw Error(Code::unavailable, "the server could not pass on an input's GPU memory");
    }
    const Access access = membership().writes_inputs ? Access::read_write : Access::read_only;
    slab.mapping = cuda::Mapping::import(slab.device(), slab.size(), file->second, access);
    files_.erase(file);
  }
  return {slab.device(), slab.mapping->address() + slab.offset_of(input.data()), input.size()};
}

DeviceMemory::Buffer DeviceMemory::show(const BufferRef& input, int device) {
  const DeviceBytes bytes = bytes_of(input);
  const bool is_safe =
      holding_of(input).sharing == Sharing::exclusive || !membership().writes_inputs;
  if (is_safe && device == bytes.device) return std::make_shared<Shown>(input.share());
  Buffer copy = allocate(device, bytes.size);
  if (!copy) copy = cuda::allocate_private(device, bytes.size);
  gather({bytes}, device, copy->address());
  return copy;
}

BufferRef DeviceMemory::capture(const DeviceBytes& bytes, std::size_t alignment) {
  if (bytes.size == 0) return {};
  is_settled_ = false;
  if (const auto next = exclusive_.upper_bound(bytes.address); next != exclusive_.begin()) {
    Holding& holding = *std::prev(next)->second;
    const std::size_t offset = bytes.address - holding.address();
    const bool is_inside = offset + bytes.size <= holding.extent.size;
    if (is_inside && bytes.address % alignment == 0 &&
        (holding.loan != 0 || announce(holding.slab))) {
      return BufferRef(holding).slice(offset, bytes.size);
    }
  }
  return copy_later(bytes);
}

BufferRef DeviceMemory::copy_later(const DeviceBytes& bytes) {
  BufferRef copy = new_block(bytes.device, bytes.size);
  if (copy.size() == 0 || !announce(holding_of(copy).slab)) return capture_on_host(bytes);
  copies_[bytes.device].push_back({holding_of(copy).address(), bytes.address, bytes.size});
  count_copy(bytes.size);
  is_settled_ = false;
  return copy;
}

BufferRef DeviceMemory::capture_on_host(const DeviceBytes& bytes) {
  BufferRef copy = membership().host.allocate(bytes.size);
  download(bytes, copy.data());
  return copy;
}

void DeviceMemory::put_bytes(ExportQueue& out, const BufferRef& bytes) {
  Holding& holding = holding_of(bytes);
  if (holding.is_shown) return membership().host.put_bytes(out, copy_later(bytes_of(bytes)));
  if (holding.loan != 0) {
    out.put(Placement::loan);
    out.put(holding.loan);
  } else {
    out.put(Placement::device_handover);
    out.put(SlabInfo{holding.slab.id(), holding.slab.size(), holding.slab.device()});
    out.put(holding.extent);
    holding.is_handed_over = true;
  }
  out.put(Extent{holding.slab.offset_of(bytes.data()) - holding.extent.offset, bytes.size()});
  is_settled_ = false;
}

void DeviceMemory::settle() {
  if (is_settled_) return;
  if (copies_.empty()) cuda::Gpu::synchronize_all();
  for (const auto& [device, segments] : copies_) cuda::Gpu::at(device).copy(segments);
  copies_.clear();  // not before: if one fails, its block must not be sent as it is
  for (const auto& [slab, extent, loan] : std::exchange(cooling_, {})) {
    if (loan != 0) {
      membership().host.repay(loan);
    } else {
      slab->free.add(extent);
    }
  }
  is_settled_ = true;
}

void DeviceMemory::detach(ArenaId slab) {
  files_.erase(slab);
  others_.erase(slab);
}

}  // namespace pyruntime
