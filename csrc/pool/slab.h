// The pool's GPU memory, as the server sees it. A slab is an arena on a GPU.
//
// A worker creates slabs as it needs them, and allocates outputs from them. The server never calls
// CUDA. It only counts references, and holds each slab's descriptor, which keeps the memory alive
// if its creator dies.
#pragma once

#include "pool/pool.h"

namespace pyruntime {

// What a block on a GPU is aligned to, and a multiple of.
inline constexpr std::size_t device_block = 512;

// A slab's id is the id of its creator's arena, followed by a number that the creator chooses.
constexpr ArenaId slab_id(ArenaId creator, std::uint32_t number) { return creator << 32 | number; }
// Zero for an arena of host memory.
constexpr ArenaId creator_of(ArenaId id) { return id >> 32; }

struct SlabInfo {
  ArenaId id;
  std::size_t size;
  std::int64_t device;
};

class Slab final : public Arena {
 public:
  using OnFree = std::function<void(Extent)>;

  // Throws Error if `info`, which comes from the worker, is impossible.
  Slab(const SlabInfo& info, Descriptor file, std::shared_ptr<WorkerArena> creator, OnFree on_free)
      : Arena(info.id, std::move(file), checked_size(info, *creator),
              static_cast<int>(info.device)),
        creator_(std::move(creator)),
        on_free_(std::move(on_free)) {}

  ~Slab() {
    ++creator_->pool_state().destroyed_slabs;
    if (!on_free_) usage_table().subtract(creator_->account(), size());
  }

  // As `WorkerArena::adopt`.
  BufferRef adopt(Extent extent) {
    record_lease(leased_, *this, extent, device_block);
    std::size_t& leased_bytes = creator_->pool_state().leased_on_device[device()];
    return BufferRef(*new LeasedBlock<Slab>(*this, extent, leased_bytes));
  }

  // Call it when the creator has died and its account has been emptied. The slab then counts
  // against the pool's limit again, until its last block is free.
  void orphan() {
    on_free_ = nullptr;
    usage_table().add(creator_->account(), size());
  }

 private:
  friend class LeasedBlock<Slab>;

  static std::size_t checked_size(const SlabInfo& info, const WorkerArena& creator) {
    const bool is_possible =
        creator_of(info.id) == creator.id() && info.device >= 0 &&
        std::cmp_less(info.device, creator.pool_state().leased_on_device.size()) &&
        info.size != 0 &&
        info.size <= creator.usage_table().of_device(static_cast<int>(info.device)).limit();
    if (!is_possible) throw Error(Code::internal, "it handed over GPU memory outside the pool");
    return info.size;
  }

  void on_free(Extent extent) {
    leased_.erase(extent.offset);
    if (on_free_) on_free_(extent);
  }
  UsageTable usage_table() const { return creator_->usage_table().of_device(device()); }

  std::shared_ptr<WorkerArena> creator_;  // which keeps the account open
  OnFree on_free_;                        // null in an orphan
  LeasedExtents leased_;
};

}  // namespace pyruntime
