#include "pool/slab.h"

namespace pyruntime {
namespace {

std::size_t checked_size(const SlabInfo& info, const WorkerArena& maker) {
  const bool is_possible =
      maker_of(info.id) == maker.id() && info.device >= 0 &&
      std::cmp_less(info.device, maker.pool_state().leased_on_device.size()) && info.size != 0 &&
      info.size <= maker.usage_table().of_device(static_cast<int>(info.device)).limit();
  if (!is_possible) throw Error(Code::internal, "it handed over GPU memory outside the pool");
  return info.size;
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
  std::size_t& leased_bytes() {
    return slab_->maker_->pool_state().leased_on_device[slab_->device()];
  }

  void destroy() noexcept override {
    leased_bytes() -= extent_.size;
    slab_->leased_.erase(extent_.offset);
    if (slab_->on_free_) slab_->on_free_(extent_);
    delete this;
  }

  std::shared_ptr<Slab> slab_;
  Extent extent_;
};

Slab::Slab(const SlabInfo& info, Descriptor file, std::shared_ptr<WorkerArena> maker,
           OnFree on_free)
    : Arena(info.id, std::move(file), checked_size(info, *maker), static_cast<int>(info.device)),
      maker_(std::move(maker)),
      on_free_(std::move(on_free)) {}

Slab::~Slab() {
  ++maker_->pool_state().slabs_gone;
  if (!on_free_)
    usage_table().set(maker_->account(), usage_table().bytes_of(maker_->account()) - size());
}

BufferRef Slab::adopt(Extent extent) {
  claim(leased_, *this, extent, device_block);
  return BufferRef(*new CountedBlock(*this, extent));
}

void Slab::orphan() {
  on_free_ = nullptr;
  usage_table().set(maker_->account(), usage_table().bytes_of(maker_->account()) + size());
}

}  // namespace pyruntime
