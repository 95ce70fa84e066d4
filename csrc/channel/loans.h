// How tensors' bytes cross one worker's channel, on the server's side.
#pragma once

#include <map>
#include <memory>
#include <unordered_map>

#include "channel/protocol.h"
#include "pool/pool.h"

namespace pyruntime {

class Loans {
 public:
  Loans(Pool& pool, Outbox& outbox, Descriptor arena_socket);
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;
  ~Loans() { close(); }

  const WorkerArena& arena() const { return *arena_; }

  // Returns how many bytes it had to copy into the pool.
  std::size_t put_bytes(const Lease& bytes);
  Lease take_bytes(Message& message);
  // Follows the last tensor of a message, whose blocks may each hold several.
  void end_message() { handed_over_.clear(); }
  void on_repayments(Message& message);

  LoanId next_loan() const { return next_loan_; }
  // Ends loans of which the worker never heard.
  void withdraw(LoanId first, LoanId end);

  // Has the worker give back the memory and the mappings that it no longer needs.
  void trim();
  // The worker is dead.
  void close();

 private:
  bool attach(const Arena& arena);
  const Lease& loan(LoanId id) const;

  Pool& pool_;
  Outbox& outbox_;
  Descriptor arena_socket_;
  std::shared_ptr<WorkerArena> arena_;
  std::map<ArenaId, std::weak_ptr<const Arena>> attached_;
  // What the worker may still read. A cancel or a timeout does not end a loan: only the worker's
  // word, or its death, does.
  std::unordered_map<LoanId, Lease> loans_;
  LoanId next_loan_ = 1;
  std::map<std::size_t, Lease> handed_over_;  // by offset
};

}  // namespace pyruntime
