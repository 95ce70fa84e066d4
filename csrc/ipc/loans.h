// How tensors' bytes cross one worker's channel, on the server's side.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "ipc/protocol.h"
#include "pool/slab.h"

namespace pyruntime {

class Loans {
 public:
  Loans(Pool& pool, ExportQueue& outbox, Descriptor arena_socket);
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;
  ~Loans() { close(); }

  const WorkerArena& arena() const { return *arena_; }

  // Returns how many bytes it had to copy into the pool.
  std::size_t put_bytes(const BufferRef& bytes);
  BufferRef take_bytes(Message& message);
  // Follows the last tensor of a message, whose blocks may each hold several.
  void end_message() { handed_over_.clear(); }
  void on_repayments(Message& message);
  void on_dropped_slabs(Message& message);

  LoanId next_loan() const { return next_loan_; }
  // Ends loans of which the worker never heard.
  void withdraw(LoanId first, LoanId end);

  // Has the worker give back the memory and the mappings that it no longer needs.
  void trim();
  // Has it unmap the slabs that are gone, whose memory it would keep. Says whether there were any.
  bool detach_slabs() { return slabs_gone_ != pool_.pool_state().slabs_gone && detach(); }
  // The worker is dead.
  void close();

 private:
  bool attach(const Arena& arena);
  bool detach();
  const BufferRef& loan(LoanId id) const;
  void put_device_bytes(const BufferRef& bytes);
  Slab& slab(const SlabInfo& facts);
  void receive_slabs();

  Pool& pool_;
  ExportQueue& outbox_;
  Descriptor arena_socket_;
  std::shared_ptr<WorkerArena> arena_;
  std::map<ArenaId, std::weak_ptr<const Arena>> attached_;
  // What the worker may still read. A cancel or a timeout does not end a loan: only the worker's
  // word, or its death, does.
  std::unordered_map<LoanId, BufferRef> loans_;
  LoanId next_loan_ = 1;
  std::map<std::pair<ArenaId, std::size_t>, BufferRef> handed_over_;  // by arena and offset
  std::map<ArenaId, std::shared_ptr<Slab>> slabs_;                    // the worker's own
  std::map<ArenaId, Descriptor> slab_files_;                          // until they are first used
  std::uint64_t slabs_gone_ = 0;
};

}  // namespace pyruntime
