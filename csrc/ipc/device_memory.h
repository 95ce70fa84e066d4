// A worker's view of the pool on the GPUs: its own slabs, and the inputs that it has on loan.
//
// The rules are those of host memory (worker_memory.h), with one more, because a GPU's work is
// queued: nothing is published, repaid or used again before `settle` has waited for that work.
// Every call is made under the GIL. CUDA is not touched until a tensor is on a GPU.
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

// Row-major bytes that somebody keeps alive: on a GPU, or with `on_host`, in host memory.
struct DeviceBytes {
  int device = on_host;
  cuda::Address address = 0;
  std::size_t size = 0;
};

class DeviceMemory {
 public:
  using Buffer = std::shared_ptr<cuda::Buffer>;

  struct Membership {
    WorkerMemory& host;
    ArenaId arena;
    Account account;
    UsageTable usage_table;
    const Descriptor& socket;
    bool writes_inputs;
  };

  DeviceMemory();
  ~DeviceMemory();

  // Until then, while the model loads, there is no pool.
  void join(Membership membership) { membership_.emplace(std::move(membership)); }

  // Whether `device` is a GPU of this machine's on which the pool may have memory.
  bool has_pool(int device) {
    return membership_ && device >= 0 && device < cuda::max_gpus &&
           usage_table(device).limit() != 0;
  }

  // For the model. Null if the pool is full.
  Buffer allocate(int device, std::size_t size);
  // An input in place, or a copy if the model must not have that.
  Buffer show(const BufferRef& input, int device);
  // An input, to be read at once.
  DeviceBytes bytes_of(const BufferRef& input);

  // These two copy, and count it. `gather` lays the parts end to end.
  void download(const DeviceBytes& from, void* to);
  void gather(const std::vector<DeviceBytes>& parts, int device, cuda::Address to);

  // An output's bytes: its own block if it has one, and otherwise a copy that `settle` makes.
  // They must stay as they are until then. If the pool is full, the copy is on the host.
  BufferRef capture(const DeviceBytes& bytes, std::size_t alignment);
  BufferRef capture_on_host(const DeviceBytes& bytes);

  bool is_settled() const { return is_settled_; }
  // Waits for the GPUs, makes the captured copies, and frees what was dropped.
  void settle();

  // The channel's side.
  BufferRef take_loan(Message& message);
  // Whether the descriptor of its slab has come.
  bool can_map(const BufferRef& input) const;
  void put_bytes(ExportQueue& out, const BufferRef& bytes);
  bool has_dropped_slabs() const { return !dropped_.empty(); }
  void put_dropped_slabs(ExportQueue& out);
  void on_descriptor(ArenaId slab, Descriptor file) { files_[slab] = std::move(file); }
  void on_free(ArenaId slab, Extent extent);
  void detach(ArenaId slab);
  // Drops the slabs that have been empty since the last trim.
  void trim();

 private:
  class MappedSlab;
  class Holding;
  class Shown;

  // A block or a loan that the model has let go of, but that queued work may still use.
  struct Cooling {
    MappedSlab* slab;
    Extent extent;
    LoanId loan;
  };

  static Holding& holding_of(const BufferRef& buffer_ref);
  Membership& membership();
  UsageTable usage_table(int device) { return membership().usage_table.of_device(device); }
  std::span<std::byte> pinned(int device);
  void count_copy(std::size_t bytes);

  BufferRef new_block(int device, std::size_t size);
  BufferRef reuse(int device, std::size_t size);
  bool grow(int device, std::size_t size);
  void drop_empty_slabs(auto is_chosen);
  bool announce(MappedSlab& slab);
  BufferRef copy_later(const DeviceBytes& bytes);

  std::optional<Membership> membership_;
  std::map<ArenaId, std::unique_ptr<MappedSlab>> own_;
  std::map<ArenaId, std::unique_ptr<MappedSlab>> others_;
  std::map<ArenaId, Descriptor> files_;  // of others' slabs, until they are mapped
  std::uint32_t last_slab_ = 0;
  std::vector<ArenaId> dropped_;                            // of which the server has yet to hear
  std::map<cuda::Address, Holding*> exclusive_;             // what an output may be part of
  std::map<int, std::vector<cuda::DeviceSegment>> copies_;  // by device
  std::vector<Cooling> cooling_;
  std::span<std::byte> pinned_;
  bool is_settled_ = true;
};

}  // namespace pyruntime
