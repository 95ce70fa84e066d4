// The shared-memory tensor pool, as the server sees it. The engine owns the one `Pool`.
//
// Frontends allocate requests' tensors from the server's own arena. Each worker allocates outputs
// from its `WorkerArena`, and hands the blocks over with its results. The server counts the
// references to every block, and tells the owner when one is free. Until then it is "leased".
#pragma once

#include <bitset>
#include <functional>
#include <vector>

#include "pool/allocator.h"
#include "pool/buffer_ref.h"

namespace pyruntime {

// What all arenas share. Blocks keep it alive, so a BufferRef may outlive the Pool.
struct PoolState {
  explicit PoolState(std::size_t limit) : usage_table(limit) {}

  UsageTable usage_table;
  std::bitset<UsageTable::accounts> open_accounts;
  ArenaId last_arena = 0;
  std::size_t leased_bytes = 0;
  std::vector<std::size_t> leased_on_device;  // one for each GPU
  std::uint64_t destroyed_slabs = 0;
};

using LeasedExtents = std::map<std::size_t, std::size_t>;  // sizes by offset

// Records a block that a worker hands over. Throws Error unless the block is inside the arena, is
// aligned to `unit`, and overlaps no leased block.
void record_lease(LeasedExtents& leased, const Arena& arena, Extent extent, std::size_t unit);

// A block of a CountedArena or a Slab. It keeps that alive, and adds its size to `leased_bytes`.
template <typename Owner>
class LeasedBlock final : public Block {
 public:
  LeasedBlock(Owner& arena, Extent extent, std::size_t& leased_bytes)
      : Block(arena.data() + extent.offset, extent.size, &arena),
        owner_(std::static_pointer_cast<Owner>(arena.shared_from_this())),
        extent_(extent),
        leased_bytes_(leased_bytes) {
    leased_bytes_ += extent_.size;
  }

 private:
  void destroy() noexcept override {
    leased_bytes_ -= extent_.size;
    owner_->on_free(extent_);
    delete this;
  }

  std::shared_ptr<Owner> owner_;
  Extent extent_;
  std::size_t& leased_bytes_;
};

// An arena in host memory whose blocks the server counts. It lives until the last of them is free.
class CountedArena : public Arena {
 public:
  explicit CountedArena(std::shared_ptr<PoolState> pool_state);
  virtual ~CountedArena();

  Account account() const { return account_; }
  PoolState& pool_state() const { return *pool_state_; }
  UsageTable& usage_table() const { return pool_state_->usage_table; }

 protected:
  BufferRef lease(Extent extent);

 private:
  friend class LeasedBlock<CountedArena>;
  virtual void on_free(Extent extent) = 0;

  std::shared_ptr<PoolState> pool_state_;
  Account account_ = 0;
};

class ServerArena final : public CountedArena {
 public:
  explicit ServerArena(std::shared_ptr<PoolState> pool_state)
      : CountedArena(std::move(pool_state)), allocator_(*this, usage_table(), account()) {}

  BufferRef allocate(std::size_t length) {
    const auto extent = allocator_.allocate(length);
    return extent ? lease(*extent).slice(0, length) : BufferRef::on_heap(length);
  }
  void trim() { allocator_.trim(); }

 private:
  void on_free(Extent extent) override { allocator_.free(extent); }

  Allocator allocator_;
};

class WorkerArena final : public CountedArena {
 public:
  using CountedArena::CountedArena;

  struct Owner {
    std::function<void(Extent)> on_free;           // a block can be used again
    std::function<void(std::uint64_t)> on_return;  // the server no longer refers to this buffer
  };
  void set_owner(Owner owner) { owner_ = std::move(owner); }
  // Takes over a block from the worker. Throws Error unless it is whole, unleased pages here.
  BufferRef adopt(Extent extent);
  // Refers to bytes that the worker lends as the input of a call that its model makes. They are
  // either in its arena, or on loan to it. `on_return` later gets the `id`.
  BufferRef borrow(std::uint64_t id, Extent extent);
  BufferRef borrow(std::uint64_t id, BufferRef loan);
  // The worker is dead. Its memory goes back to the system, each leased block when it is free.
  void orphan();

 private:
  class BorrowedBlock;

  void on_free(Extent extent) override;
  void on_return(std::uint64_t id);
  void punch_unleased();

  std::optional<Owner> owner_;
  std::size_t borrowed_ = 0;
  LeasedExtents leased_;
};

class Pool final : public Storage {
 public:
  explicit Pool(std::size_t limit) : pool_state_(std::make_shared<PoolState>(limit)) {}

  // From the heap if the size is small or the pool is full, so that work can always advance.
  BufferRef allocate(std::size_t size) override {
    return size < smallest_pooled_tensor ? BufferRef::on_heap(size) : own_->allocate(size);
  }
  std::shared_ptr<WorkerArena> add_worker_arena() {
    return std::make_shared<WorkerArena>(pool_state_);
  }
  void trim() { own_->trim(); }
  // Lets workers keep this many bytes on each GPU, and pin this many. Call it once.
  void open_devices(const std::vector<std::size_t>& limits, std::size_t pinned);

  const PoolState& pool_state() const { return *pool_state_; }
  const UsageTable& usage_table() const { return pool_state_->usage_table; }
  std::size_t leased_bytes() const { return pool_state_->leased_bytes; }

 private:
  std::shared_ptr<PoolState> pool_state_;
  std::shared_ptr<ServerArena> own_ = std::make_shared<ServerArena>(pool_state_);
};

}  // namespace pyruntime
