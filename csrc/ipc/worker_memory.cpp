#include "ipc/worker_memory.h"

#include <sys/mman.h>

namespace pyruntime {

class WorkerMemory::PoolBlock final : public Block {
 public:
  PoolBlock(WorkerMemory& owner, const Arena& arena, Extent part, BufferHandle buffer_handle,
            Sharing how)
      : Block(arena.data() + part.offset, part.size, &arena),
        memory(owner),
        start(arena.data() + part.offset),
        extent(part),
        handle(buffer_handle),
        sharing(how),
        entry(owner.blocks_.emplace(start, this)) {}

  WorkerMemory& memory;
  std::byte* start;
  Extent extent;
  BufferHandle handle;  // zero for a block of our arena
  Sharing sharing;
  std::size_t times_lent = 0;
  std::byte* private_pages = nullptr;  // a copy-on-write view of `pages()`
  bool is_handed_over = false;
  BufferRef model_ref;  // set while an array of the model's refers to the bytes
  decltype(WorkerMemory::blocks_)::iterator entry;

  bool is_in_use() const { return model_ref.block() != nullptr || times_lent != 0; }
  std::size_t page_offset() const { return extent.offset % page_size(); }
  Extent pages() const {
    return {extent.offset - page_offset(), round_up_to_pages(page_offset() + extent.size)};
  }

 private:
  void destroy() noexcept override {
    memory.forget(*this);
    delete this;
  }
};

namespace {

// Below this, copying a borrowed input is cheaper than mapping it.
constexpr std::size_t smallest_mapped_input = std::size_t{256} * 1024;

// In a worker, every BufferRef into a host arena refers to a PoolBlock.
WorkerMemory::PoolBlock* pool_block_of(const BufferRef& buffer_ref) {
  if (buffer_ref.arena() == nullptr || buffer_ref.is_on_device()) return nullptr;
  return static_cast<WorkerMemory::PoolBlock*>(buffer_ref.block());
}

}  // namespace

WorkerMemory::WorkerMemory(ArenaId id, Account account, Descriptor arena, Descriptor usage_table,
                           Descriptor arena_socket, bool writes_inputs, DeviceMemory& devices)
    : arena_(id, std::move(arena), Access::read_write),
      usage_table_(std::move(usage_table)),
      allocator_(arena_, usage_table_, account),
      arena_socket_(std::move(arena_socket)),
      writes_inputs_(writes_inputs),
      devices_(devices) {
  devices_.attach({*this, id, account, usage_table_, arena_socket_, writes_inputs});
}

WorkerMemory::PoolBlock* WorkerMemory::new_block(std::size_t size) {
  if (is_in_child_) return nullptr;
  const auto extent = allocator_.allocate(size);
  return extent ? new PoolBlock(*this, arena_, *extent, 0, Sharing::exclusive) : nullptr;
}

void WorkerMemory::forget(PoolBlock& block) {
  const std::scoped_lock lock(mutex_);
  blocks_.erase(block.entry);
  if (block.private_pages != nullptr) {
    copy_on_write_.erase(&block);
    munmap(block.private_pages, block.pages().size);
  }
  if (is_in_child_) return;
  if (block.handle != 0) {
    released_handles_.push_back(block.handle);
  } else if (!block.is_handed_over) {
    allocator_.free(block.extent);
  }
}

void* WorkerMemory::allocate_array(std::size_t size) {
  const std::scoped_lock lock(mutex_);
  PoolBlock* block = new_block(size);
  if (block == nullptr) return nullptr;
  block->model_ref = BufferRef(*block);
  return block->start;
}

std::size_t WorkerMemory::array_size(void* address) {
  const std::scoped_lock lock(mutex_);
  return blocks_.find(static_cast<std::byte*>(address))->second->extent.size;
}

void WorkerMemory::free_array(void* address) {
  const std::scoped_lock lock(mutex_);
  release(blocks_.find(static_cast<std::byte*>(address))->second);
}

WorkerMemory::PoolBlock* WorkerMemory::expose(const BufferRef& input, bool is_batch_input) {
  PoolBlock* block = pool_block_of(input);
  if (block == nullptr) return nullptr;
  const std::scoped_lock lock(mutex_);
  if (block->sharing == Sharing::shared && writes_inputs_) return nullptr;
  if (block->sharing == Sharing::borrowed && writes_inputs_) {
    if (!is_batch_input || input.size() < smallest_mapped_input) return nullptr;
    const Extent pages = block->pages();
    void* view = mmap(nullptr, pages.size, PROT_READ | PROT_WRITE, MAP_PRIVATE,
                      input.arena()->file().get(), static_cast<off_t>(pages.offset));
    if (view == MAP_FAILED) return nullptr;
    block->private_pages = static_cast<std::byte*>(view);
    copy_on_write_.insert(block);
  }
  block->model_ref = input.share();
  return block;
}

void* WorkerMemory::exposed_address(const PoolBlock* block) {
  return block->private_pages == nullptr ? block->start
                                         : block->private_pages + block->page_offset();
}

void WorkerMemory::detach_from_lenders() {
  const std::scoped_lock lock(mutex_);
  if (copy_on_write_.empty()) return;
  for (const PoolBlock* block : std::exchange(copy_on_write_, {})) {
    // A write makes the kernel copy the page. This one changes nothing, whatever other threads do.
    for (std::size_t at = 0; at < block->pages().size; at += page_size()) {
      __atomic_fetch_add(reinterpret_cast<volatile char*>(block->private_pages + at), 0,
                         __ATOMIC_RELAXED);
    }
    count_copy(block->extent.size);
  }
}

bool WorkerMemory::lend(Outbox& out, const BufferRef& bytes) {
  const std::scoped_lock lock(mutex_);
  PoolBlock* block = pool_block_of(bytes);
  if (block == nullptr || !block->is_in_use()) return false;
  ++block->times_lent;
  lent_.emplace(++last_lent_, bytes.share());
  const std::byte* origin = block->handle == 0 ? arena_.data() : block->start;
  out.put(BytesLocation::borrowed, last_lent_, block->handle);
  out.put(Extent{static_cast<std::size_t>(bytes.data() - origin), bytes.size()});
  return true;
}

void WorkerMemory::on_returned(BufferHandle id) {
  const std::scoped_lock lock(mutex_);
  const auto lent = lent_.extract(id);
  --pool_block_of(lent.mapped())->times_lent;
}

void WorkerMemory::release(PoolBlock* block) {
  const std::scoped_lock lock(mutex_);
  const BufferRef last = std::move(block->model_ref);
}

BufferRef WorkerMemory::capture(const void* address, std::size_t size, std::size_t alignment) {
  const auto* start = static_cast<const std::byte*>(address);
  if (size >= smallest_pooled_tensor && reinterpret_cast<std::uintptr_t>(start) % alignment == 0) {
    const std::scoped_lock lock(mutex_);
    if (const auto next = blocks_.upper_bound(start); next != blocks_.begin()) {
      PoolBlock& block = *std::prev(next)->second;
      const auto offset = static_cast<std::size_t>(start - block.start);
      if (block.sharing == Sharing::exclusive && offset + size <= block.extent.size) {
        return BufferRef(block).slice(offset, size);
      }
    }
  }
  count_copy(size);
  return copy({static_cast<const char*>(address), size});
}

BufferRef WorkerMemory::allocate(std::size_t size) {
  if (size < smallest_pooled_tensor) return BufferRef::on_heap(size);
  const std::scoped_lock lock(mutex_);
  PoolBlock* block = new_block(size);
  return block == nullptr ? BufferRef::on_heap(size) : BufferRef(*block).slice(0, size);
}

BufferRef WorkerMemory::take_bytes(Message& message) {
  const auto location = message.take<BytesLocation>();
  if (location == BytesLocation::in_message) {
    const std::string_view bytes = message.take_text();
    return Storage().copy(bytes);
  }
  if (location == BytesLocation::device_handle) {
    BufferRef bytes = devices_.take_handle(message);
    const std::scoped_lock lock(mutex_);
    if (!devices_.can_map(bytes)) receive_arenas();
    return bytes;
  }
  const auto handle = message.take<BufferHandle>();
  const auto id = message.take<ArenaId>();
  const auto extent = message.take<Extent>();
  const auto sharing = message.take<Sharing>();
  const std::scoped_lock lock(mutex_);
  if (id != arena_.id() && !others_.contains(id)) receive_arenas();
  const Arena& arena = id == arena_.id() ? arena_ : others_.at(id);
  return BufferRef(*new PoolBlock(*this, arena, extent, handle, sharing));
}

void WorkerMemory::put_bytes(Outbox& out, const BufferRef& bytes) {
  if (bytes.is_on_device()) return devices_.put_bytes(out, bytes);
  const std::scoped_lock lock(mutex_);
  PoolBlock* block = pool_block_of(bytes);
  if (block == nullptr) {
    out.put(BytesLocation::in_message);
    return out.put(bytes.view());
  }
  if (block->is_in_use()) {
    count_copy(bytes.size());
    return put_bytes(out, copy(bytes.view()));
  }
  if (block->handle != 0) {
    out.put(BytesLocation::handle, block->handle);
  } else {
    out.put(BytesLocation::handover, block->extent);
    block->is_handed_over = true;
  }
  out.put(Extent{static_cast<std::size_t>(bytes.data() - block->start), bytes.size()});
}

void WorkerMemory::trim() {
  devices_.trim();
  const std::scoped_lock lock(mutex_);
  allocator_.trim();
}

void WorkerMemory::receive_arenas() {
  const Access access = writes_inputs_ ? Access::read_write : Access::read_only;
  while (auto arena = receive_arena(arena_socket_)) {
    if (creator_of(arena->first) != 0) {
      devices_.on_descriptor(arena->first, std::move(arena->second));
    } else {
      others_.try_emplace(arena->first, arena->first, std::move(arena->second), access);
    }
  }
}

void WorkerMemory::detach(ArenaId id) {
  const std::scoped_lock lock(mutex_);
  receive_arenas();  // it may have been sent for a batch that was revoked
  others_.erase(id);
  devices_.detach(id);
}

void WorkerMemory::before_fork() {
  mutex_.lock();
  if (is_in_child_) return;
  detach_from_lenders();
  for (const auto& [start, block] : blocks_) {
    const std::size_t size = block->pages().size;
    void* copy = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (copy != MAP_FAILED) std::memcpy(copy, start - block->page_offset(), size);
    snapshots_.push_back({block->start - block->page_offset(), copy, size});
  }
}

void WorkerMemory::after_fork_in_parent() {
  for (const Snapshot& snapshot : snapshots_) {
    if (snapshot.copy != MAP_FAILED) munmap(snapshot.copy, snapshot.size);
  }
  snapshots_.clear();
  mutex_.unlock();
}

void WorkerMemory::after_fork_in_child() {
  for (const Snapshot& snapshot : snapshots_) {
    // With no memory for its copy, the child must not go on with the shared bytes.
    invariant(snapshot.copy != MAP_FAILED &&
              mremap(snapshot.copy, snapshot.size, snapshot.size, MREMAP_MAYMOVE | MREMAP_FIXED,
                     snapshot.original) != MAP_FAILED);
  }
  snapshots_.clear();
  is_in_child_ = true;
  new (&mutex_) std::recursive_mutex;  // its owner was a thread of the parent
}

}  // namespace pyruntime
