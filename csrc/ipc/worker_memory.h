// A worker's access to the shared-memory pool, through which tensors pass without being copied.
//
// The worker allocates from an arena of its own, and maps other processes' arenas to read inputs.
// The Cython code calls this class to allocate NumPy arrays and to turn tensors into arrays and
// back. ServerLink calls it to read and write tensors in messages. SharedBuffers (shared_buffers.h)
// is the counterpart in the server.
//
// A model must never be able to tell that memory is shared. So it sees an input in place only if it
// cannot disturb another reader or writer, and an output is handed to the server only once the
// model has dropped all its references to it. In every other case the bytes are copied.
#pragma once

#include <map>
#include <mutex>
#include <set>
#include <vector>

#include "ipc/device_memory.h"
#include "ipc/protocol.h"
#include "pool/allocator.h"

namespace pyruntime {

class WorkerMemory final : public Storage {
 public:
  // Pool memory that this worker uses: a block of its own arena, or an input that it has a
  // BufferHandle to.
  class PoolBlock;

  // With `writes_inputs` false, other arenas are mapped read-only.
  WorkerMemory(ArenaId id, Account account, Descriptor arena, Descriptor usage_table,
               Descriptor arena_socket, bool writes_inputs, DeviceMemory& devices);

  DeviceMemory& devices() { return devices_; }

  // For NumPy's allocator, from any thread. Null if the pool is full.
  void* allocate_array(std::size_t size);
  bool owns(const void* address) const { return arena_.contains(address); }
  std::size_t array_size(void* address);
  void free_array(void* address);

  // Lets the model use an input in place, at `exposed_address`, until `release`. Returns null if
  // the model must be given a copy instead.
  PoolBlock* expose(const BufferRef& input, bool is_batch_input);
  static void* exposed_address(const PoolBlock* block);
  void release(PoolBlock* block);

  // Returns an output's bytes in a form that outlives the model's array: a reference if they are in
  // the pool and nobody else can see them, and otherwise a copy.
  BufferRef capture(const void* address, std::size_t size, std::size_t alignment);
  BufferRef allocate(std::size_t size) override;

  void count_copy(std::size_t bytes) { copied_bytes_ += bytes; }
  std::size_t take_copied_bytes() { return std::exchange(copied_bytes_, 0); }

  // The rest is for ServerLink. These two read and write a tensor's bytes in a message.
  BufferRef take_bytes(Message& message);
  void put_bytes(Outbox& out, const BufferRef& bytes);
  // Writes an input of a call to another model without copying it, although the model keeps it.
  // Returns false if that is not possible. The server's `return_borrowed` leads to `on_returned`.
  bool lend(Outbox& out, const BufferRef& bytes);
  void on_returned(BufferHandle id);
  // An input that a calling model has lent is mapped copy-on-write, and so would show that model's
  // later writes. Before a request ends, this copies those that our model still holds.
  void detach_from_lenders();
  // Queues a handle for release. The queued ones are sent with the next message to the server.
  void release_handle(BufferHandle handle) {
    const std::scoped_lock lock(mutex_);
    released_handles_.push_back(handle);
  }
  void put_released_handles(Outbox& out) {
    const std::scoped_lock lock(mutex_);
    out.put_list(released_handles_);
    released_handles_.clear();
  }
  bool has_released_handles() {
    const std::scoped_lock lock(mutex_);
    return !released_handles_.empty();
  }
  void on_free(Extent extent) {
    const std::scoped_lock lock(mutex_);
    allocator_.free(extent);
  }
  void detach(ArenaId id);
  void trim();

  // For pthread_atfork. A child would share the model's arrays with its parent and with other
  // steps, so it gets private copies at the same addresses, and leaves the pool.
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();
  bool is_in_child() const { return is_in_child_; }

 private:
  struct Snapshot {
    std::byte* original;
    void* copy;
    std::size_t size;
  };

  PoolBlock* new_block(std::size_t size);
  void forget(PoolBlock& block);
  void receive_arenas();

  std::recursive_mutex mutex_;
  Arena arena_;
  UsageTable usage_table_;
  Allocator allocator_;
  Descriptor arena_socket_;
  bool writes_inputs_;
  DeviceMemory& devices_;
  std::map<ArenaId, Arena> others_;
  std::multimap<const std::byte*, PoolBlock*> blocks_;  // only shared inputs can overlap
  std::set<PoolBlock*> copy_on_write_;                  // see `detach_from_lenders`
  std::map<BufferHandle, BufferRef> lent_;
  BufferHandle last_lent_ = 0;
  std::vector<BufferHandle> released_handles_;
  std::size_t copied_bytes_ = 0;
  std::vector<Snapshot> snapshots_;
  bool is_in_child_ = false;
};

}  // namespace pyruntime
