// The server's record of the pool memory that it shares with one worker.
//
// WorkerLink calls `put_bytes` for each tensor that it sends, and `take_bytes` for each that it
// receives. A large tensor is not copied. The worker is sent a BufferHandle, and this class holds a
// reference to the buffer until the worker releases that handle or dies. In the other direction the
// worker hands over a block of its own arena, which this class checks and wraps in a BufferRef.
// When the last such reference goes, the worker is told that it may reuse the block.
//
// WorkerMemory (worker_memory.h) is the counterpart in the worker.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "ipc/protocol.h"
#include "pool/slab.h"

namespace pyruntime {

class SharedBuffers {
 public:
  SharedBuffers(Pool& pool, Outbox& outbox, Descriptor arena_socket);
  SharedBuffers(const SharedBuffers&) = delete;
  SharedBuffers& operator=(const SharedBuffers&) = delete;
  ~SharedBuffers() { close(); }

  const WorkerArena& arena() const { return *arena_; }

  // Writes a tensor's bytes, or a handle to them, to the current message. Returns how many bytes it
  // had to copy into the pool for that.
  std::size_t put_bytes(const BufferRef& bytes);
  // Reads a tensor's bytes from a worker's message. Throws Error if the message is invalid.
  BufferRef take_bytes(Message& message);
  // Call this after each message. Within one message, several tensors may share a block.
  void end_message() { handed_over_.clear(); }
  void on_released_handles(Message& message);
  void on_dropped_slabs(Message& message);

  BufferHandle next_handle() const { return next_handle_; }
  // Drops the handles in [first, end), whose batch was revoked before the worker claimed it.
  void withdraw(BufferHandle first, BufferHandle end) {
    for (BufferHandle id = first; id != end; ++id) by_handle_.erase(id);
  }

  // Tells the worker to give up the memory and the mappings that it no longer needs.
  void trim();
  // Tells the worker to unmap the arenas and GPU slabs that are gone, since a mapping would keep
  // their memory allocated. Returns whether there were any.
  bool detach();
  // Releases everything, once the worker is dead.
  void close();

 private:
  bool attach(const Arena& arena);
  const BufferRef& buffer_of(BufferHandle id) const;
  void put_device_bytes(const BufferRef& bytes);
  Slab& slab(const SlabInfo& info);
  void receive_slabs();

  Pool& pool_;
  Outbox& outbox_;
  Descriptor arena_socket_;
  std::shared_ptr<WorkerArena> arena_;
  std::map<ArenaId, std::weak_ptr<const Arena>> attached_;  // whose descriptors the worker has
  // The buffers that the worker may still be reading. They outlive a cancel or a timeout, and go
  // only when the worker releases the handle or dies.
  std::unordered_map<BufferHandle, BufferRef> by_handle_;
  BufferHandle next_handle_ = 1;
  std::map<std::pair<ArenaId, std::size_t>, BufferRef> handed_over_;  // by arena and offset
  std::map<ArenaId, std::shared_ptr<Slab>> slabs_;                    // that the worker has made
  std::map<ArenaId, Descriptor> slab_files_;                          // until they are first used
};

}  // namespace pyruntime
