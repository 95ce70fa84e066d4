// A worker's access to the pool's GPU memory. It is the GPU counterpart of worker_memory.h.
//
// The worker allocates blocks from slabs, which are large GPU allocations that it creates and
// shares with the server by descriptor. It maps other workers' slabs to read its inputs. The Cython
// code calls this class for a model's GPU arrays, and WorkerMemory calls it for tensors in
// messages.
//
// The rules for avoiding copies are those of host memory, plus one, because a GPU runs work
// asynchronously: no block is sent, released or reused until `synchronize` has waited for that
// work. Every call is made under the GIL. CUDA is not initialised until a tensor is on a GPU.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "cuda/memory.h"
#include "ipc/protocol.h"
#include "pool/slab.h"

namespace pyruntime {

class WorkerMemory;

static_assert(cuda::max_gpus == UsageTable::devices);

// A range of memory that the caller keeps alive: on a GPU, or in host memory if `on_host`.
struct DeviceBytes {
  int device = on_host;
  cuda::Address address = 0;
  std::size_t size = 0;
};

class DeviceMemory {
 public:
  using Buffer = std::shared_ptr<cuda::Buffer>;

  struct PoolAccess {
    WorkerMemory& host;
    ArenaId arena;
    Account account;
    UsageTable usage_table;
    const Descriptor& socket;
    bool writes_inputs;
  };

  DeviceMemory();
  ~DeviceMemory();

  // Called once the model has loaded. Until then there is no pool to allocate from.
  void attach(PoolAccess pool) { pool_.emplace(std::move(pool)); }

  // Whether `device` is a GPU of this machine's on which the pool may have memory.
  bool has_pool(int device) {
    return pool_ && device >= 0 && device < cuda::max_gpus && usage_table(device).limit() != 0;
  }

  // Allocates an array for the model. Returns null if the pool is full.
  Buffer allocate(int device, std::size_t size);
  // Gives the model an input on `device`: in place if that is safe, and otherwise a copy.
  Buffer expose(const BufferRef& input, int device);
  // An input's address, for a caller that reads it immediately.
  DeviceBytes bytes_of(const BufferRef& input);

  // These two copy, and add to the copy metric. `gather` concatenates the parts at `to`.
  void download(const DeviceBytes& from, void* to);
  void gather(const std::vector<DeviceBytes>& parts, int device, cuda::Address to);

  // Returns an output's bytes for sending: its block if it is in the pool, and otherwise a copy.
  // `synchronize` makes that copy, so the bytes must not change until then. If the pool is full,
  // the copy is on the host.
  BufferRef capture(const DeviceBytes& bytes, std::size_t alignment);
  BufferRef capture_on_host(const DeviceBytes& bytes);

  bool is_synchronized() const { return is_synchronized_; }
  // Waits for the GPUs, makes the captured copies, and frees what was dropped.
  void synchronize();

  // The rest is for WorkerMemory and ServerLink, which read and write messages.
  BufferRef take_handle(Message& message);
  // Whether the descriptor of the input's slab has arrived.
  bool can_map(const BufferRef& input) const;
  void put_bytes(Outbox& out, const BufferRef& bytes);
  bool has_dropped_slabs() const { return !dropped_.empty(); }
  void put_dropped_slabs(Outbox& out) { out.put_list(std::exchange(dropped_, {})); }
  void on_descriptor(ArenaId slab, Descriptor file) { files_[slab] = std::move(file); }
  void on_free(ArenaId slab, Extent extent);
  void detach(ArenaId slab);
  // Drops the slabs that have been empty since the last trim.
  void trim();

 private:
  class MappedSlab;
  class PoolBlock;
  class ModelBuffer;

  // A block that the model has dropped, but that queued GPU work may still use.
  struct PendingFree {
    MappedSlab* slab;
    Extent extent;
    BufferHandle handle;
  };

  static PoolBlock& pool_block_of(const BufferRef& buffer_ref);
  PoolAccess& pool() {
    if (!pool_) throw Error(Code::internal, "the worker has not joined the pool");
    return *pool_;
  }
  UsageTable usage_table(int device) { return pool().usage_table.of_device(device); }
  std::span<std::byte> pinned(int device);
  void count_copy(std::size_t bytes);

  BufferRef new_block(int device, std::size_t size);
  BufferRef reuse(int device, std::size_t size);
  bool grow(int device, std::size_t size);
  void drop_empty_slabs(auto is_chosen);
  bool share_with_server(MappedSlab& slab);
  BufferRef copy_later(const DeviceBytes& bytes);

  std::optional<PoolAccess> pool_;
  std::map<ArenaId, std::unique_ptr<MappedSlab>> own_;
  std::map<ArenaId, std::unique_ptr<MappedSlab>> others_;
  std::map<ArenaId, Descriptor> files_;  // of others' slabs, until they are mapped
  std::uint32_t last_slab_ = 0;
  std::vector<ArenaId> dropped_;                            // not yet reported to the server
  std::map<cuda::Address, PoolBlock*> exclusive_;           // blocks that may become outputs
  std::map<int, std::vector<cuda::DeviceSegment>> copies_;  // by device
  std::vector<PendingFree> pending_frees_;
  std::span<std::byte> pinned_;
  bool is_synchronized_ = true;
};

}  // namespace pyruntime
