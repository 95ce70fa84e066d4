#include "ipc/loans.h"

#include "ipc/arena_socket.h"

namespace pyruntime {
namespace {

BufferRef part_of(const BufferRef& whole, Extent part) {
  Message::expect(part.offset <= whole.size() && part.size <= whole.size() - part.offset);
  return whole.slice(part.offset, part.size);
}

std::vector<UsageTable> device_usage_tables(const Pool& pool) {
  std::vector<UsageTable> usage_tables;
  while (usage_tables.size() < pool.pool_state().leased_on_device.size()) {
    usage_tables.push_back(pool.usage_table().of_device(static_cast<int>(usage_tables.size())));
  }
  return usage_tables;
}

}  // namespace

Loans::Loans(Pool& pool, ExportQueue& outbox, Descriptor arena_socket)
    : pool_(pool),
      outbox_(outbox),
      arena_socket_(std::move(arena_socket)),
      arena_(pool.add_worker_arena()) {
  attached_.emplace(arena_->id(), arena_);
  arena_->set_owner({[this](Extent extent) { outbox_.post_values(ToWorker::free, extent); },
                     [this](LoanId id) { outbox_.post_values(ToWorker::give_back, id); }});
}

void Loans::close() {
  if (!arena_) return;
  for (UsageTable& usage_table : device_usage_tables(pool_)) usage_table.set(arena_->account(), 0);
  pool_.usage_table().of_pinned().set(arena_->account(), 0);
  for (const auto& [id, slab] : slabs_) slab->orphan();
  std::exchange(arena_, nullptr)->orphan();
  handed_over_.clear();
  loans_.clear();
  slabs_.clear();
  slab_files_.clear();
  arena_socket_ = {};  // a descriptor that waits in it would keep a slab's memory
}

bool Loans::detach() {
  slabs_gone_ = pool_.pool_state().slabs_gone;
  return 0 != std::erase_if(attached_, [&](const auto& entry) {
           if (!entry.second.expired()) return false;
           outbox_.post_values(ToWorker::detach, entry.first);
           return true;
         });
}

void Loans::trim() {
  detach();
  bool holds_memory = pool_.usage_table().bytes_of(arena_->account()) != 0 || !loans_.empty();
  for (const UsageTable& usage_table : device_usage_tables(pool_)) {
    holds_memory = holds_memory || usage_table.bytes_of(arena_->account()) != 0;
  }
  if (holds_memory) outbox_.post_values(ToWorker::trim);
}

void Loans::withdraw(LoanId first, LoanId end) {
  for (LoanId id = first; id != end; ++id) loans_.erase(id);
}

bool Loans::attach(const Arena& arena) {
  if (attached_.contains(arena.id())) return true;
  if (!send_arena(arena_socket_, arena.id(), arena.file())) return false;
  attached_.emplace(arena.id(), arena.weak_from_this());
  return true;
}

void Loans::put_device_bytes(const BufferRef& bytes) {
  const Arena& slab = *bytes.arena();
  // If the descriptor cannot be sent, the worker fails the request.
  if (maker_of(slab.id()) != arena_->id()) attach(slab);
  outbox_.put(Placement::device_loan);
  outbox_.put(next_loan_);
  outbox_.put(SlabInfo{slab.id(), slab.size(), slab.device()});
  outbox_.put(Extent{slab.offset_of(bytes.data()), bytes.size()});
  outbox_.put(bytes.is_exclusive() ? Sharing::exclusive : Sharing::shared);
  loans_.emplace(next_loan_++, bytes.share());
}

std::size_t Loans::put_bytes(const BufferRef& bytes) {
  if (bytes.is_on_device()) {
    put_device_bytes(bytes);
    return 0;
  }
  if (bytes.size() >= smallest_pooled_tensor) {
    const bool is_pooled = bytes.arena() != nullptr;
    Sharing sharing = !is_pooled || bytes.is_exclusive() ? Sharing::exclusive : Sharing::shared;
    if (bytes.is_borrowed()) sharing = Sharing::borrowed;
    BufferRef pooled = is_pooled ? bytes.share() : pool_.allocate(bytes.size());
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

const BufferRef& Loans::loan(LoanId id) const {
  const auto found = loans_.find(id);
  Message::expect(found != loans_.end());
  return found->second;
}

BufferRef Loans::take_bytes(Message& message) {
  const auto placement = message.take<Placement>();
  if (placement == Placement::here) return pool_.copy(message.take_text());
  if (placement == Placement::loan) {
    const BufferRef& whole = loan(message.take<LoanId>());
    return part_of(whole, message.take<Extent>());
  }
  if (placement == Placement::lent) {
    const auto id = message.take<LoanId>();
    const auto ours = message.take<LoanId>();
    const auto part = message.take<Extent>();
    Message::expect(ours == 0 || !loan(ours).is_on_device());
    return ours == 0 ? arena_->borrow(id, part) : arena_->borrow(id, part_of(loan(ours), part));
  }
  Message::expect(placement == Placement::handover || placement == Placement::device_handover);
  Slab* home = placement == Placement::handover ? nullptr : &slab(message.take<SlabInfo>());
  const auto block = message.take<Extent>();
  BufferRef& adopted = handed_over_[{home ? home->id() : arena_->id(), block.offset}];
  if (adopted.size() == 0) adopted = home ? home->adopt(block) : arena_->adopt(block);
  return part_of(adopted, message.take<Extent>());
}

void Loans::receive_slabs() {
  while (auto sent = receive_arena(arena_socket_)) {
    slab_files_[sent->first] = std::move(sent->second);
  }
}

Slab& Loans::slab(const SlabInfo& facts) {
  if (const auto known = slabs_.find(facts.id); known != slabs_.end()) return *known->second;
  receive_slabs();
  auto file = slab_files_.extract(facts.id);
  Message::expect(!file.empty());
  auto made = std::make_shared<Slab>(facts, std::move(file.mapped()), arena_,
                                     [this, id = facts.id](Extent extent) {
                                       outbox_.post_values(ToWorker::free_on_device, id, extent);
                                     });
  return *(slabs_[facts.id] = std::move(made));
}

void Loans::on_dropped_slabs(Message& message) {
  receive_slabs();
  for (std::size_t left = message.take_count(); left != 0; --left) {
    const auto id = message.take<ArenaId>();
    slab_files_.erase(id);
    if (const auto known = slabs_.find(id); known != slabs_.end()) {
      Message::expect(known->second.use_count() == 1);  // each leased block has a count
      slabs_.erase(known);
    }
  }
}

void Loans::on_repayments(Message& message) {
  for (std::size_t left = message.take_count(); left != 0; --left) {
    Message::expect(loans_.erase(message.take<LoanId>()) == 1);
  }
}

}  // namespace pyruntime
