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
constexpr ArenaId maker_of(ArenaId id) { return id >> 32; }

struct SlabInfo {
  ArenaId id;
  std::size_t size;
  std::int64_t device;
};

class Slab final : public Arena {
 public:
  using OnFree = std::function<void(Extent)>;

  // Throws Error if `info`, which comes from the worker, is impossible.
  Slab(const SlabInfo& info, Descriptor file, std::shared_ptr<WorkerArena> creator, OnFree on_free);
  ~Slab();

  // As `WorkerArena::adopt`.
  BufferRef adopt(Extent extent);
  // Call it when the creator has died and its account has been emptied. The slab then counts
  // against the pool's limit again, until its last block is free.
  void orphan();

 private:
  friend class LeasedBlock<Slab>;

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
