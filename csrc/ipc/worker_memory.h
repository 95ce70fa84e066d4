// A worker's view of the pool: its own arena, and the inputs that it has on loan.
//
// Zero copy never shows. A model sees pool memory only while nobody else can write it, and memory
// is passed on only once the model has let go of it. In every other case the bytes are copied.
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
  // A block of our arena, or a loan.
  class Holding;

  // With `writes_inputs` false, other arenas are mapped read-only.
  WorkerMemory(ArenaId id, Account account, Descriptor arena, Descriptor usage_table,
               Descriptor arena_socket, bool writes_inputs, DeviceMemory& devices);

  DeviceMemory& devices() { return devices_; }

  // For NumPy's allocator, from any thread. Null if the pool is full.
  void* allocate_array(std::size_t size);
  bool owns(const void* address) const { return arena_.contains(address); }
  std::size_t array_size(void* address);
  void free_array(void* address);

  // Lets the model see an input in place, until `release`. Null if it must be given a copy.
  Holding* show(const BufferRef& input, bool is_of_batch);
  static void* shown_address(const Holding* holding);
  void release(Holding* holding);

  // An output's bytes, safe from being freed when the model's objects go.
  BufferRef capture(const void* address, std::size_t size, std::size_t alignment);
  BufferRef allocate(std::size_t size) override;

  void count_copy(std::size_t bytes) { copied_bytes_ += bytes; }
  std::size_t take_copied_bytes() { return std::exchange(copied_bytes_, 0); }

  // The channel's side.
  BufferRef take_bytes(Message& message);
  void put_bytes(ExportQueue& out, const BufferRef& bytes);
  // Puts bytes that the model keeps, with no copy, if that is possible.
  bool lend(ExportQueue& out, const BufferRef& bytes);
  void on_given_back(LoanId id);
  // Before a call ends: borrowed inputs that the model still has must stop following their owner's.
  void detach_from_lenders();
  void repay(LoanId loan);
  void put_repayments(ExportQueue& out);
  bool owes_repayments();
  void on_free(Extent extent);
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

  Holding* hold_new_block(std::size_t size);
  void forget(Holding& holding);
  void receive_arenas();

  std::recursive_mutex mutex_;
  Arena arena_;
  UsageTable usage_table_;
  Allocator allocator_;
  Descriptor arena_socket_;
  bool writes_inputs_;
  DeviceMemory& devices_;
  std::map<ArenaId, Arena> others_;
  std::multimap<const std::byte*, Holding*> holdings_;  // only shared loans can overlap
  std::set<Holding*> following_;  // borrowed inputs that the model sees through a private mapping
  std::map<LoanId, BufferRef> lent_;
  LoanId last_lent_ = 0;
  std::vector<LoanId> repayments_;
  std::size_t copied_bytes_ = 0;
  std::vector<Snapshot> snapshots_;
  bool is_in_child_ = false;
};

}  // namespace pyruntime
