#include "pool/slab.h"

namespace pyruntime {
namespace {

std::size_t checked_size(const SlabFacts& facts, const WorkerArena& maker) {
  const bool is_possible =
      maker_of(facts.id) == maker.id() && facts.device >= 0 &&
      std::cmp_less(facts.device, maker.books().leased_on_device.size()) && facts.size != 0 &&
      facts.size <= maker.ledger().of_device(static_cast<int>(facts.device)).limit();
  if (!is_possible) throw Error(Code::internal, "it handed over GPU memory outside the pool");
  return facts.size;
}

}  // namespace

class Slab::CountedBlock final : public Block {
 public:
  CountedBlock(Slab& slab, Extent extent)
      : Block(slab.data() + extent.offset, extent.size, &slab),
        slab_(std::static_pointer_cast<Slab>(slab.shared_from_this())),
        extent_(extent) {
    leased_bytes() += extent_.size;
  }

 private:
  std::size_t& leased_bytes() { return slab_->maker_->books().leased_on_device[slab_->device()]; }

  void destroy() noexcept override {
    leased_bytes() -= extent_.size;
    slab_->leased_.erase(extent_.offset);
    if (slab_->on_free_) slab_->on_free_(extent_);
    delete this;
  }

  std::shared_ptr<Slab> slab_;
  Extent extent_;
};

Slab::Slab(const SlabFacts& facts, Descriptor file, std::shared_ptr<WorkerArena> maker,
           OnFree on_free)
    : Arena(facts.id, std::move(file), checked_size(facts, *maker), static_cast<int>(facts.device)),
      maker_(std::move(maker)),
      on_free_(std::move(on_free)) {}

Slab::~Slab() {
  ++maker_->books().slabs_gone;
  if (!on_free_) ledger().set(maker_->account(), ledger().balance(maker_->account()) - size());
}

BufferRef Slab::adopt(Extent extent) {
  claim(leased_, *this, extent, device_block);
  return BufferRef(*new CountedBlock(*this, extent));
}

void Slab::orphan() {
  on_free_ = nullptr;
  ledger().set(maker_->account(), ledger().balance(maker_->account()) + size());
}

}  // namespace pyruntime
