#include "ipc/worker_memory.h"

#include <sys/mman.h>

#include <algorithm>

#include "ipc/arena_socket.h"

namespace pyruntime {

class WorkerMemory::Holding final : public Block {
 public:
  Holding(WorkerMemory& owner, const Arena& arena, Extent part, LoanId loan_id, Sharing how)
      : Block(arena.data() + part.offset, part.size, &arena),
        memory(owner),
        start(arena.data() + part.offset),
        extent(part),
        loan(loan_id),
        sharing(how),
        entry(owner.holdings_.emplace(start, this)) {}

  WorkerMemory& memory;
  std::byte* start;
  Extent extent;
  LoanId loan;  // zero for a block of our arena
  Sharing sharing;
  std::size_t times_lent = 0;
  std::byte* private_pages = nullptr;  // a copy-on-write view of `pages()`
  bool is_handed_over = false;
  BufferRef models_lease;  // set while an array of the model's refers to the bytes
  decltype(WorkerMemory::holdings_)::iterator entry;

  bool is_in_use() const { return models_lease.block() != nullptr || times_lent != 0; }
  std::size_t lead() const { return extent.offset % page_size(); }
  Extent pages() const { return {extent.offset - lead(), round_up_to_pages(lead() + extent.size)}; }

 private:
  void destroy() noexcept override {
    memory.forget(*this);
    delete this;
  }
};

namespace {

// Below this, copying a borrowed input is cheaper than mapping it.
constexpr std::size_t smallest_mapped_input = std::size_t{256} * 1024;

// In a worker, every lease into an arena of host memory is a Holding's.
WorkerMemory::Holding* holding_of(const BufferRef& buffer_ref) {
  if (buffer_ref.arena() == nullptr || buffer_ref.is_on_device()) return nullptr;
  return static_cast<WorkerMemory::Holding*>(buffer_ref.block());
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
  devices_.join({*this, id, account, usage_table_, arena_socket_, writes_inputs});
}

WorkerMemory::Holding* WorkerMemory::hold_new_block(std::size_t size) {
  if (is_in_child_) return nullptr;
  const auto extent = allocator_.allocate(size);
  return extent ? new Holding(*this, arena_, *extent, 0, Sharing::exclusive) : nullptr;
}

void WorkerMemory::forget(Holding& holding) {
  const std::scoped_lock lock(mutex_);
  holdings_.erase(holding.entry);
  if (holding.private_pages != nullptr) {
    following_.erase(&holding);
    munmap(holding.private_pages, holding.pages().size);
  }
  if (is_in_child_) return;
  if (holding.loan != 0) {
    repayments_.push_back(holding.loan);
  } else if (!holding.is_handed_over) {
    allocator_.free(holding.extent);
  }
}

void* WorkerMemory::allocate_array(std::size_t size) {
  const std::scoped_lock lock(mutex_);
  Holding* holding = hold_new_block(size);
  if (holding == nullptr) return nullptr;
  holding->models_lease = BufferRef(*holding);
  return holding->start;
}

std::size_t WorkerMemory::array_size(void* address) {
  const std::scoped_lock lock(mutex_);
  return holdings_.find(static_cast<std::byte*>(address))->second->extent.size;
}

void WorkerMemory::free_array(void* address) {
  const std::scoped_lock lock(mutex_);
  release(holdings_.find(static_cast<std::byte*>(address))->second);
}

WorkerMemory::Holding* WorkerMemory::show(const BufferRef& input, bool is_of_batch) {
  Holding* holding = holding_of(input);
  if (holding == nullptr) return nullptr;
  const std::scoped_lock lock(mutex_);
  if (holding->sharing == Sharing::shared && writes_inputs_) return nullptr;
  if (holding->sharing == Sharing::borrowed && writes_inputs_) {
    if (!is_of_batch || input.size() < smallest_mapped_input) return nullptr;
    const Extent pages = holding->pages();
    void* view = mmap(nullptr, pages.size, PROT_READ | PROT_WRITE, MAP_PRIVATE,
                      input.arena()->file().get(), static_cast<off_t>(pages.offset));
    if (view == MAP_FAILED) return nullptr;
    holding->private_pages = static_cast<std::byte*>(view);
    following_.insert(holding);
  }
  holding->models_lease = input.share();
  return holding;
}

void* WorkerMemory::shown_address(const Holding* holding) {
  return holding->private_pages == nullptr ? holding->start
                                           : holding->private_pages + holding->lead();
}

void WorkerMemory::detach_from_lenders() {
  const std::scoped_lock lock(mutex_);
  if (following_.empty()) return;
  for (const Holding* holding : std::exchange(following_, {})) {
    // A write makes the kernel copy the page. This one changes nothing, whatever other threads do.
    for (std::size_t at = 0; at < holding->pages().size; at += page_size()) {
      __atomic_fetch_add(reinterpret_cast<volatile char*>(holding->private_pages + at), 0,
                         __ATOMIC_RELAXED);
    }
    count_copy(holding->extent.size);
  }
}

bool WorkerMemory::lend(ExportQueue& out, const BufferRef& bytes) {
  const std::scoped_lock lock(mutex_);
  Holding* holding = holding_of(bytes);
  if (holding == nullptr || !holding->is_in_use()) return false;
  ++holding->times_lent;
  lent_.emplace(++last_lent_, bytes.share());
  const std::byte* origin = holding->loan == 0 ? arena_.data() : holding->start;
  out.put(Placement::lent);
  out.put(last_lent_);
  out.put(holding->loan);
  out.put(Extent{static_cast<std::size_t>(bytes.data() - origin), bytes.size()});
  return true;
}

void WorkerMemory::on_given_back(LoanId id) {
  const std::scoped_lock lock(mutex_);
  const auto lent = lent_.extract(id);
  --holding_of(lent.mapped())->times_lent;
}

void WorkerMemory::release(Holding* holding) {
  const std::scoped_lock lock(mutex_);
  const BufferRef last = std::move(holding->models_lease);
}

BufferRef WorkerMemory::capture(const void* address, std::size_t size, std::size_t alignment) {
  const auto* start = static_cast<const std::byte*>(address);
  if (size >= smallest_pooled_tensor && reinterpret_cast<std::uintptr_t>(start) % alignment == 0) {
    const std::scoped_lock lock(mutex_);
    if (const auto next = holdings_.upper_bound(start); next != holdings_.begin()) {
      Holding& holding = *std::prev(next)->second;
      const auto offset = static_cast<std::size_t>(start - holding.start);
      if (holding.sharing == Sharing::exclusive && offset + size <= holding.extent.size) {
        return BufferRef(holding).slice(offset, size);
      }
    }
  }
  count_copy(size);
  return copy({static_cast<const char*>(address), size});
}

BufferRef WorkerMemory::allocate(std::size_t size) {
  if (size < smallest_pooled_tensor) return BufferRef::on_heap(size);
  const std::scoped_lock lock(mutex_);
  Holding* holding = hold_new_block(size);
  return holding == nullptr ? BufferRef::on_heap(size) : BufferRef(*holding).slice(0, size);
}

BufferRef WorkerMemory::take_bytes(Message& message) {
  const auto placement = message.take<Placement>();
  if (placement == Placement::here) {
    const std::string_view bytes = message.take_text();
    return Storage().copy(bytes);
  }
  if (placement == Placement::device_loan) {
    BufferRef bytes = devices_.take_loan(message);
    const std::scoped_lock lock(mutex_);
    if (!devices_.can_map(bytes)) receive_arenas();
    return bytes;
  }
  const auto loan = message.take<LoanId>();
  const auto id = message.take<ArenaId>();
  const auto extent = message.take<Extent>();
  const auto sharing = message.take<Sharing>();
  const std::scoped_lock lock(mutex_);
  if (id != arena_.id() && !others_.contains(id)) receive_arenas();
  const Arena& arena = id == arena_.id() ? arena_ : others_.at(id);
  return BufferRef(*new Holding(*this, arena, extent, loan, sharing));
}

void WorkerMemory::put_bytes(ExportQueue& out, const BufferRef& bytes) {
  if (bytes.is_on_device()) return devices_.put_bytes(out, bytes);
  const std::scoped_lock lock(mutex_);
  Holding* holding = holding_of(bytes);
  if (holding == nullptr) {
    out.put(Placement::here);
    return out.put_text(bytes.view());
  }
  if (holding->is_in_use()) {
    count_copy(bytes.size());
    return put_bytes(out, copy(bytes.view()));
  }
  if (holding->loan != 0) {
    out.put(Placement::loan);
    out.put(holding->loan);
  } else {
    out.put(Placement::handover);
    out.put(holding->extent);
    holding->is_handed_over = true;
  }
  out.put(Extent{static_cast<std::size_t>(bytes.data() - holding->start), bytes.size()});
}

void WorkerMemory::repay(LoanId loan) {
  const std::scoped_lock lock(mutex_);
  repayments_.push_back(loan);
}

void WorkerMemory::put_repayments(ExportQueue& out) {
  const std::scoped_lock lock(mutex_);
  out.put(repayments_.size());
  for (const LoanId loan : repayments_) out.put(loan);
  repayments_.clear();
}

bool WorkerMemory::owes_repayments() {
  const std::scoped_lock lock(mutex_);
  return !repayments_.empty();
}

void WorkerMemory::on_free(Extent extent) {
  const std::scoped_lock lock(mutex_);
  allocator_.free(extent);
}

void WorkerMemory::trim() {
  devices_.trim();
  const std::scoped_lock lock(mutex_);
  allocator_.trim();
}

void WorkerMemory::receive_arenas() {
  const Access access = writes_inputs_ ? Access::read_write : Access::read_only;
  while (auto arena = receive_arena(arena_socket_)) {
    if (maker_of(arena->first) != 0) {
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
  for (const auto& [start, holding] : holdings_) {
    const std::size_t size = holding->pages().size;
    void* copy = mmap(nullptr, size, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    if (copy != MAP_FAILED) std::memcpy(copy, start - holding->lead(), size);
    snapshots_.push_back({holding->start - holding->lead(), copy, size});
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
