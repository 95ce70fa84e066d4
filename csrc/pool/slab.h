// The pool on the GPUs, as the server sees it. The server never calls CUDA.
//
// A worker makes slabs as it needs them, and allocates from them as from its arena. The server
// holds each one's descriptor, which keeps the memory alive when its maker dies.
#pragma once

#include "pool/pool.h"

namespace pyruntime {

// What a block on a GPU is aligned to, and a multiple of.
inline constexpr std::size_t device_block = 512;

// A slab's id is its maker's arena's, and then a number of the maker's choice.
constexpr ArenaId slab_id(ArenaId maker, std::uint32_t number) { return maker << 32 | number; }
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

  // Throws Error if the info cannot be true.
  Slab(const SlabInfo& info, Descriptor file, std::shared_ptr<WorkerArena> maker, OnFree on_free);
  ~Slab();

  // As `WorkerArena::adopt`.
  BufferRef adopt(Extent extent);
  // Its maker is dead, and the maker's account has been emptied. The slab counts against the pool's
  // bound again, until its last block is free.
  void orphan();

 private:
  class CountedBlock;

  UsageTable usage_table() const { return maker_->usage_table().of_device(device()); }

  std::shared_ptr<WorkerArena> maker_;  // which keeps the account open
  OnFree on_free_;                      // null in an orphan
  LeasedExtents leased_;
};

}  // namespace pyruntime
