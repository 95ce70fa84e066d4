#include "channel/loans.h"

#include "channel/arena_socket.h"

namespace pyruntime {
namespace {

Lease part_of(const Lease& whole, Extent part) {
  Message::expect(part.offset <= whole.size() && part.size <= whole.size() - part.offset);
  return whole.slice(part.offset, part.size);
}

}  // namespace

Loans::Loans(Pool& pool, Outbox& outbox, Descriptor arena_socket)
    : pool_(pool),
      outbox_(outbox),
      arena_socket_(std::move(arena_socket)),
      arena_(pool.add_worker_arena()) {
  attached_.emplace(arena_->id(), arena_);
  arena_->set_owner({[this](Extent extent) { outbox_.post_values(ToWorker::free, extent); },
                     [this](LoanId id) { outbox_.post_values(ToWorker::give_back, id); }});
}

void Loans::close() {
  if (arena_) std::exchange(arena_, nullptr)->orphan();
  handed_over_.clear();
  loans_.clear();
}

void Loans::trim() {
  std::erase_if(attached_, [&](const auto& entry) {
    if (!entry.second.expired()) return false;
    outbox_.post_values(ToWorker::detach, entry.first);
    return true;
  });
  const bool holds_memory = pool_.ledger().balance(arena_->account()) != 0 || !loans_.empty();
  if (holds_memory) outbox_.post_values(ToWorker::trim);
}

void Loans::withdraw(LoanId first, LoanId end) {
  for (LoanId id = first; id != end; ++id) loans_.erase(id);
}

bool Loans::attach(const Arena& arena) {
  if (attached_.contains(arena.id())) return true;
  if (!send_arena(arena_socket_, arena)) return false;
  attached_.emplace(arena.id(), arena.weak_from_this());
  return true;
}

std::size_t Loans::put_bytes(const Lease& bytes) {
  if (bytes.size() >= smallest_pooled_tensor) {
    const bool is_pooled = bytes.arena() != nullptr;
    Sharing sharing = !is_pooled || bytes.is_exclusive() ? Sharing::exclusive : Sharing::shared;
    if (bytes.is_borrowed()) sharing = Sharing::borrowed;
    Lease pooled = is_pooled ? bytes.share() : pool_.allocate(bytes.size());
    if (pooled.arena() != nullptr && attach(*pooled.arena())) {
      if (!is_pooled) std::memcpy(pooled.data(), bytes.data(), bytes.size());
      outbox_.put(Placement::loan);
      outbox_.put(next_loan_);
      outbox_.put(pooled.arena()->id());
      outbox_.put(Extent{pooled.arena()->offset_of(pooled.data()), pooled.size()});
      outbox_.put(sharing);
      loans_.emplace(next_loan_++, std::move(pooled));
      return is_pooled ? 0 : bytes.size();
    }
  }
  outbox_.put(Placement::here);
  outbox_.put_text(bytes.view());
  return 0;
}

const Lease& Loans::loan(LoanId id) const {
  const auto found = loans_.find(id);
  Message::expect(found != loans_.end());
  return found->second;
}

Lease Loans::take_bytes(Message& message) {
  const auto placement = message.take<Placement>();
  if (placement == Placement::here) return pool_.copy(message.take_text());
  if (placement == Placement::loan) {
    const Lease& whole = loan(message.take<LoanId>());
    return part_of(whole, message.take<Extent>());
  }
  if (placement == Placement::lent) {
    const auto id = message.take<LoanId>();
    const auto ours = message.take<LoanId>();
    const auto part = message.take<Extent>();
    return ours == 0 ? arena_->borrow(id, part) : arena_->borrow(id, part_of(loan(ours), part));
  }
  Message::expect(placement == Placement::handover);
  const auto block = message.take<Extent>();
  Lease& adopted = handed_over_[block.offset];
  if (adopted.size() == 0) adopted = arena_->adopt(block);
  return part_of(adopted, message.take<Extent>());
}

void Loans::on_repayments(Message& message) {
  for (std::size_t left = message.take_count(); left != 0; --left) {
    Message::expect(loans_.erase(message.take<LoanId>()) == 1);
  }
}

}  // namespace pyruntime
