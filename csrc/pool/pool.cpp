#include "pool/pool.h"

#include "base/text.h"

namespace pyruntime {

// Any one arena may hold all that the pool allows. That takes address space, and no memory.
CountedArena::CountedArena(std::shared_ptr<PoolState> pool_state)
    : Arena(++pool_state->last_arena, round_up_to_pages(pool_state->usage_table.limit() + 1)),
      pool_state_(std::move(pool_state)) {
  if (pool_state_->open_accounts.all()) {
    throw Error(Code::unavailable,
                text("the pool serves at most ", UsageTable::accounts, " processes"));
  }
  while (pool_state_->open_accounts[account_]) ++account_;
  pool_state_->open_accounts.set(account_);
}

CountedArena::~CountedArena() {
  usage_table().set(account_, 0);
  pool_state_->open_accounts[account_] = false;
}

BufferRef CountedArena::lease(Extent extent) {
  return BufferRef(*new LeasedBlock<CountedArena>(*this, extent, pool_state_->leased_bytes));
}

void record_lease(LeasedExtents& leased, const Arena& arena, Extent extent, std::size_t unit) {
  const bool is_whole = extent.size != 0 && (extent.offset | extent.size) % unit == 0;
  if (!is_whole || !arena.contains(extent.offset, extent.size)) {
    throw Error(Code::internal, "it handed over memory outside its arena's pages");
  }
  const auto next = leased.lower_bound(extent.end());
  if (next != leased.begin() && std::prev(next)->first + std::prev(next)->second > extent.offset) {
    throw Error(Code::internal, "it handed over memory that is already in use");
  }
  leased.emplace_hint(next, extent.offset, extent.size);
}

BufferRef WorkerArena::adopt(Extent extent) {
  record_lease(leased_, *this, extent, page_size());
  return lease(extent);
}

class WorkerArena::BorrowedBlock final : public Block {
 public:
  BorrowedBlock(WorkerArena& lender, std::uint64_t id, const Arena& arena, Extent extent,
                BufferRef loan)
      : Block(arena.data() + extent.offset, extent.size, &arena),
        lender_(std::static_pointer_cast<WorkerArena>(lender.shared_from_this())),
        id_(id),
        loan_(std::move(loan)) {
    ++lender_->borrowed_;
  }

 private:
  bool is_borrowed() const override { return true; }
  void destroy() noexcept override {
    lender_->on_return(id_);
    delete this;
  }

  std::shared_ptr<WorkerArena> lender_;
  std::uint64_t id_;
  BufferRef loan_;
};

BufferRef WorkerArena::borrow(std::uint64_t id, Extent extent) {
  if (!contains(extent.offset, extent.size)) {
    throw Error(Code::internal, "it lent memory outside its arena");
  }
  return BufferRef(*new BorrowedBlock(*this, id, *this, extent, {}));
}

BufferRef WorkerArena::borrow(std::uint64_t id, BufferRef loan) {
  const Arena& arena = *loan.arena();
  const Extent extent{arena.offset_of(loan.data()), loan.size()};
  return BufferRef(*new BorrowedBlock(*this, id, arena, extent, std::move(loan)));
}

void WorkerArena::on_return(std::uint64_t id) {
  --borrowed_;
  if (owner_) return owner_->on_return(id);
  punch_unleased();
}

void WorkerArena::orphan() {
  owner_.reset();
  punch_unleased();
}

void WorkerArena::punch_unleased() {
  if (borrowed_ != 0) return;
  std::size_t gap = 0;
  std::size_t kept = 0;
  for (const auto& [offset, length] : leased_) {
    punch(gap, offset - gap);
    gap = offset + length;
    kept += length;
  }
  punch(gap, size() - gap);
  usage_table().set(account(), kept);
}

void WorkerArena::on_free(Extent extent) {
  leased_.erase(extent.offset);
  if (owner_) return owner_->on_free(extent);
  punch(extent.offset, extent.size);
  usage_table().subtract(account(), extent.size);
}

void Pool::open_devices(const std::vector<std::size_t>& limits, std::size_t pinned) {
  invariant(pool_state_->leased_on_device.empty() && limits.size() <= UsageTable::devices);
  pool_state_->leased_on_device.resize(limits.size());
  int device = 0;
  for (const std::size_t limit : limits) usage_table().of_device(device++).set_limit(limit);
  usage_table().of_pinned().set_limit(pinned);
}

}  // namespace pyruntime
